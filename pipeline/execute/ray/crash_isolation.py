"""Finds a row that crashes its actor every time, and fails that row alone.

Ray retries a restarted actor's blocks first, and without limit. So such an actor marks each block in the cluster's
key-value store before it starts on it, and clears the mark afterwards. A block that is still marked runs alone, and
after another crash row by row. A row that has crashed twice by itself fails. An actor that never crashed does none
of this.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pipeline.execute.ray import internals
from pipeline.execute.row import ActiveRow
from stages.core.errors import RowError

_CRASHES_ALONE = 2


class CrashIsolation:
    def __init__(self, run_id: str, stage: str, calls: int) -> None:
        self._prefix = f"panscan/{run_id}/{stage}/".encode()
        self._stage = stage
        self._watched = 2 * (calls + 1)  # twice the blocks that an actor holds
        self._crashes_together = 2 if calls > 1 else 1
        self._turn = threading.Lock()
        self._running = 0
        self._quiet = threading.Condition()

    def process(self, rows: list[ActiveRow], work: Callable[[list[ActiveRow]], None]) -> None:
        self._watched -= 1
        block = self._prefix + b"block/" + rows[0].id.encode()
        if self._watched < 0:
            with self._turn_to_run(alone=False):
                return work(rows)
        with self._turn_to_run(alone=bool(crashes := _crashes(block))), _marked(block):
            if crashes < self._crashes_together:
                return work(rows)
            for row in rows:
                if _crashes(key := self._prefix + b"row/" + row.id.encode()) >= _CRASHES_ALONE:
                    row.fail(
                        self._stage, RowError("crashed", "the actor died or hung each time that it worked on this row")
                    )
                elif not row.has_ended:
                    with _marked(key):
                        work([row])
        return None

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
