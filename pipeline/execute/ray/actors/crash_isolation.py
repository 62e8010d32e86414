"""Finds a row that crashes its actor every time, and fails that row alone.

After a crash, an actor marks what it is about to work on in the cluster's key-value store, and clears the mark
afterwards. A row that has crashed twice by itself fails. Where nothing has crashed, none of this is done.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pipeline.execute.ray import internals
from pipeline.execute.ray.actors.starting import ActorConfig
from pipeline.execute.row import ActiveRow
from stages.core.errors import RowError
from stages.core.record import Record

_CRASHES = 2
_ROWS_TOGETHER = 32
_CRASHED = RowError("crashed", "the actor died or hung each time that it worked on this row")


@contextmanager
def on_trial(config: ActorConfig, stage: str, step: str, record: Record) -> Iterator[None]:
    """For an actor that works on this record alone."""
    if _crashes(key := config.key(f"{stage}/{step}/{record.id}")) >= _CRASHES:
        record.fail(stage, _CRASHED)
        yield
    else:
        with _marked(key):
            yield


class CrashIsolation:
    """For an engine, whose blocks Ray retries first, and without limit. Rows that are still marked run alone, and after
    another crash one by one."""

    def __init__(self, config: ActorConfig, blocks: int) -> None:
        self._key = config.key
        self._watched = 2 * (blocks + 1)  # twice the blocks that an actor holds
        self._turn = threading.Lock()
        self._running = 0
        self._quiet = threading.Condition()

    def process(self, rows: list[ActiveRow], work: Callable[[list[ActiveRow]], None]) -> None:
        self._watched -= 1
        if self._watched < 0:
            with self._turn_to_run(alone=False):
                work(rows)
        else:
            for start in range(0, len(rows), _ROWS_TOGETHER):
                self._watch(rows[start : start + _ROWS_TOGETHER], work)

    def _watch(self, rows: list[ActiveRow], work: Callable[[list[ActiveRow]], None]) -> None:
        crashes = _crashes(together := self._key(f"generate/rows/{rows[0].id}"))
        with self._turn_to_run(alone=bool(crashes)), _marked(together):
            if crashes < _CRASHES:
                work(rows)
                return
            for row in rows:
                if _crashes(key := self._key(f"generate/row/{row.id}")) >= _CRASHES:
                    row.fail("generate", _CRASHED)
                elif not row.has_ended:
                    with _marked(key):
                        work([row])

    @contextmanager
    def _turn_to_run(self, alone: bool) -> Iterator[None]:
        with self._turn, self._quiet:
            if alone:
                self._quiet.wait_for(lambda: not self._running)
                yield
                return
            self._running += 1
        try:
            yield
        finally:
            with self._quiet:
                self._running -= 1
                self._quiet.notify_all()


def _crashes(key: bytes) -> int:
    return int(internals.kv_get(key) or 0)


@contextmanager
def _marked(key: bytes) -> Iterator[None]:
    internals.kv_put(key, str(_crashes(key) + 1).encode())
    yield
    internals.kv_delete(key)
