"""The write stage. A driver gathers references to finished blocks, and writer actors commit them as part files."""

import time
from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa
import ray

from pipeline.execute.execution import Counted, counted
from pipeline.execute.flow.block import Block
from pipeline.execute.progress.watchdog import Watchdog
from pipeline.execute.ray.actors.heartbeats import Beat, Process, allowing_a_start
from pipeline.execute.resources import FEWEST_BLOCK_ROWS
from pipeline.execute.step import Pass
from pipeline.execute.writing import PartBuffer, PartWriter, Written
from stages.core.meter import Metrics, Status

_WAIT_SECONDS = 0.1


class Writer:
    """An actor, since Ray ends idle task workers, and each new one spends two seconds on its imports."""

    def __init__(self, parts: PartWriter) -> None:
        self._parts = parts
        self._beats: dict[Process, Beat] = {}

    def count(self, *tables: pa.Table) -> tuple[Counted, float]:
        """Also gives the bytes of a row."""
        blocks, metrics = list(map(Block.from_arrow, tables)), Metrics()
        for block in blocks:
            metrics.add(block.metrics)
        rows = [row for block in blocks for row in block.rows]
        return counted(rows, metrics), sum(table.nbytes for table in tables) / len(rows)

    def write(self, name: str, aside: bool, *tables: pa.Table) -> Written:
        return self._parts.write(name, [row for table in tables for row in Block.from_arrow(table).rows], aside)

    @ray.method(concurrency_group="reports")  # which writes that wait for the store must not hold up
    def report(self, process: Process, beat: Beat) -> None:
        """The first writer also gathers the other actors' reports, which saves a process."""
        self._beats[process] = beat

    @ray.method(concurrency_group="reports")
    def beats(self) -> dict[Process, Beat]:
        return self._beats.copy()


class Listener(Protocol):
    @property
    def writes_aside(self) -> bool: ...

    def count(self, finished: Counted) -> None: ...

    def note_written(self, written: Written) -> None: ...


class Sink:
    def __init__(self, listener: Listener, writer: PartWriter, names: Iterator[str], steps: Pass) -> None:
        self._listener, plan = listener, steps.resources
        # They ask for no CPU, because the actors and the readers may hold them all.
        threads = {"max_concurrency": 4, "concurrency_groups": {"reports": 1}}
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, **threads)(Writer)
        self._writers = [actor.remote(writer) for _ in range(plan.readers // 2)]
        self.status_board = self._writers[0]
        self.block_rows, self.row_bytes = plan.block_rows or FEWEST_BLOCK_ROWS, 0.0  # of late
        self._buffer, self._parts = PartBuffer(names), 0
        self._watchdog, self._ping_again = Watchdog(allowing_a_start(steps.hang_minutes)), 0.0
        self._pings = [writer.beats.remote() for writer in self._writers]
        self._counting: list[Any] = []
        self._writing: list[Any] = []
        self._uncounted: list[Any] = []

    def add(self, block: Any, size: int) -> None:
        self._buffer.add(block, size, self.block_rows)
        if self._buffer.due:
            self._commit()
        self._uncounted.append(block)

    def poll(self) -> None:
        if self._buffer.due:
            self._commit()
        self._collect(timeout=0)
        self._restart_the_hung()

    @property
    def full(self) -> bool:
        """Backpressure, for when the store is slow."""
        return self._must_wait or len(self._writing) > max(8, 2 * len(self._writers))

    def flush(self, timeout: float) -> bool:
        """Commits what it holds. Returns whether all was written in time."""
        deadline = time.monotonic() + timeout
        while self._buffer.blocks or self._writing or self._counting or self._uncounted:
            self._commit()
            self._collect(_WAIT_SECONDS)
            self._restart_the_hung()
            if time.monotonic() > deadline:
                return False
        return True

    def close(self) -> None:
        for writer in self._writers:
            ray.kill(writer)

    @property
    def _writer(self) -> Any:
        return self._writers[self._parts % len(self._writers)]

    @property
    def _must_wait(self) -> bool:
        """A part that is being written aside decides where the next one goes."""
        return self._listener.writes_aside and bool(self._writing)

    def _restart_the_hung(self) -> None:
        if time.monotonic() < self._ping_again:
            return
        self._ping_again = time.monotonic() + 1
        answered = ray.wait(self._pings, num_returns=len(self._pings), timeout=0, fetch_local=False)[0]
        self._pings = [
            w.beats.remote() if p in answered else p for w, p in zip(self._writers, self._pings, strict=True)
        ]
        for writer in self._watchdog.stalled(dict(zip(self._writers, self._pings, strict=True))):
            ray.kill(writer, no_restart=False)
            notice = f"{self._watchdog.describe('A writer', Status())}. A new one writes its rows again."
            self._listener.count(({}, Metrics(notices=[notice])))

    def _commit(self) -> None:
        if self._buffer.blocks and not self._must_wait:
            name, blocks = self._buffer.take()
            self._parts += 1
            self._writing.append(self._writer.write.remote(name, self._listener.writes_aside, *blocks))

    def _collect(self, timeout: float) -> None:
        if self._uncounted:
            self._counting.append(self._writer.count.remote(*self._uncounted))
            self._uncounted = []
        written, self._writing = ray.wait(self._writing, num_returns=len(self._writing), timeout=timeout)
        for one in ray.get(written):
            self._listener.note_written(one)
        tallied, self._counting = ray.wait(self._counting, num_returns=len(self._counting), timeout=timeout)
        for finished, row_bytes in ray.get(tallied):
            self._listener.count(finished)
            self.row_bytes = row_bytes
