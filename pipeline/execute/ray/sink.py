"""The write stage. A driver gathers references to finished blocks, and writer actors commit them as part files."""

from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa
import ray

from pipeline.execute.execution import Counted, counted
from pipeline.execute.flow.block import Block
from pipeline.execute.ray.actors.heartbeats import Beat, Process
from pipeline.execute.resources import FEWEST_BLOCK_ROWS, ResourcePlan
from pipeline.execute.writing import PartBuffer, PartWriter, Written
from stages.core.meter import Metrics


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

    def report(self, process: Process, beat: Beat) -> None:
        """The first writer also gathers the other actors' reports, which saves a process."""
        self._beats[process] = beat

    def beats(self) -> dict[Process, Beat]:
        return self._beats.copy()


class Listener(Protocol):
    @property
    def writes_aside(self) -> bool: ...

    def count(self, finished: Counted) -> None: ...

    def note_written(self, written: Written) -> None: ...


class Sink:
    def __init__(self, listener: Listener, writer: PartWriter, names: Iterator[str], plan: ResourcePlan) -> None:
        self._listener = listener
        # They ask for no CPU, because the actors and the readers may hold them all.
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, max_concurrency=4)(Writer)
        self._writers = [actor.remote(writer) for _ in range(plan.readers // 2)]
        self.status_board = self._writers[0]
        self.block_rows, self.row_bytes = plan.block_rows or FEWEST_BLOCK_ROWS, 0.0  # of late
        self._buffer, self._parts = PartBuffer(names), 0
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

    @property
    def full(self) -> bool:
        """Backpressure, for when the store is slow."""
        return self._must_wait or len(self._writing) > max(8, 2 * len(self._writers))

    def flush(self, timeout: float) -> bool:
        """Commits what it holds. Returns whether all was written in time."""
        if self._must_wait:
            self._collect(timeout)
        self._commit()
        self._collect(timeout)
        return not (self._buffer.blocks or self._writing or self._counting)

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
