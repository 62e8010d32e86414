"""The write stage. The driver gathers references to finished blocks, and writer actors commit them as parts."""

import sys
import time
import uuid
from typing import Any

import pyarrow as pa
import ray

from pipeline.execute.execution import Counted, Execution, counted
from pipeline.execute.flow.block import Block
from pipeline.execute.ray import internals
from pipeline.execute.ray.actors.heartbeats import BEAT_SECONDS, Beat, Process, Supervisor
from pipeline.execute.ray.actors.starting import ActorConfig
from pipeline.execute.ray.block_size import BlockSize
from pipeline.execute.resources import ResourcePlan
from pipeline.execute.writing import PartBuffer, PartWriter, Written
from stages.core.meter import Metrics, Status

_ACTORS_A_SECOND = 500  # whose reports the driver reads
STARTING = Status("starting the actors")


class Writer:
    """An actor, since Ray ends idle task workers, and each new one spends two seconds on its imports."""

    def __init__(self, parts: PartWriter) -> None:
        self._parts = parts
        self._beats: dict[Process, Beat] = {}

    def count(self, *tables: pa.Table) -> Counted:
        blocks, metrics = list(map(Block.from_arrow, tables)), Metrics()
        for block in blocks:
            metrics.add(block.metrics)
        return counted([row for block in blocks for row in block.rows], metrics)

    def write(self, name: str, aside: bool, *tables: pa.Table) -> Written:
        return self._parts.write(name, [row for table in tables for row in Block.from_arrow(table).rows], aside)

    def report(self, process: Process, beat: Beat) -> None:
        """The first writer also gathers the other actors' reports, which saves a process."""
        self._beats[process] = beat

    def beats(self) -> dict[Process, Beat]:
        return self._beats.copy()


class Sink:
    def __init__(self, execution: Execution, plan: ResourcePlan) -> None:
        self._execution = execution
        # They ask for no CPU, because the actors and the readers may hold them all.
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, max_concurrency=4)(Writer)
        self._writers = [actor.remote(execution.writer) for _ in range(plan.readers // 2)]
        self.status_board = self._writers[0]
        self.config = ActorConfig(uuid.uuid4().hex, execution.eager, self.status_board, execution.is_served)
        self._block_size, self._bytes = BlockSize(self.config, plan), 0
        self._buffer, self._parts = PartBuffer(execution.run.part_names), 0
        self._counting: list[Any] = []
        self._writing: list[Any] = []
        self._uncounted: list[Any] = []
        pools = {"fetch": plan.fetch.actors, "preprocess": plan.cpu.actors}
        pools |= {} if plan.gpus_per_engine else {"generate": plan.engine.actors}
        self._supervisor = Supervisor(execution.options.resources.hang_minutes, pools)
        self._asked, self._ask_again = self.status_board.beats.remote(), 0.0

    def add(self, block: Any, size: int) -> None:
        self._buffer.add(block, size, self._block_size.rows)
        self._bytes += size
        if self._buffer.due:
            self._commit()
        self._uncounted.append(block)

    def poll(self) -> None:
        if self._buffer.due:
            self._commit()
        self._collect(timeout=0)
        if time.monotonic() >= self._ask_again and ray.wait([self._asked], timeout=0)[0]:
            self._execution.count(({}, Metrics(notices=self._supervisor.note(ray.get(self._asked)))))
            starting = [] if any(process.stage == "generate" for process in self.beats) else [STARTING]
            self._execution.progress.statuses = [*(beat.status for beat in self.beats.values()), *starting]
            self._size_blocks()
            self._asked = self.status_board.beats.remote()
            self._ask_again = time.monotonic() + max(BEAT_SECONDS, len(self.beats) / _ACTORS_A_SECOND)

    @property
    def beats(self) -> dict[Process, Beat]:
        return self._supervisor.beats

    @property
    def full(self) -> bool:
        """Backpressure, for when the store is slow."""
        return len(self._writing) > max(8, 2 * len(self._writers))

    def flush(self, timeout: float) -> bool:
        """Commits what it holds. Returns whether all was written in time."""
        self._commit()
        self._collect(timeout)
        return not self._writing and not self._counting

    def close(self) -> None:
        for writer in self._writers:
            ray.kill(writer)
        internals.kv_delete(self.config.key(""), as_prefix=True)

    def _size_blocks(self) -> None:
        execution, steps = self._execution, len(self._execution.names)
        engines = [beat.status for process, beat in self.beats.items() if process.stage == "generate"]
        at_work = sum(bool(one.rows or one.progress) and not one.phase for one in engines)
        ended = execution.record.tally.ended
        left = (execution.todo - ended) // steps if execution.run.plan.is_complete else sys.maxsize
        self._block_size.note(ended // steps, self._bytes, left, at_work)

    @property
    def _writer(self) -> Any:
        return self._writers[self._parts % len(self._writers)]

    def _commit(self) -> None:
        if self._buffer.blocks:
            (name, blocks), aside = self._buffer.take(), self._execution.run.writes_aside
            self._parts += 1
            self._writing.append(self._writer.write.remote(name, aside, *blocks))
            if aside:  # this part decides where the next one goes
                self._execution.note_written(ray.get(self._writing.pop()))

    def _collect(self, timeout: float) -> None:
        if self._uncounted:
            self._counting.append(self._writer.count.remote(*self._uncounted))
            self._uncounted = []
        written, self._writing = ray.wait(self._writing, num_returns=len(self._writing), timeout=timeout)
        for one in ray.get(written):
            self._execution.note_written(one)
        tallied, self._counting = ray.wait(self._counting, num_returns=len(self._counting), timeout=timeout)
        for finished in ray.get(tallied):
            self._execution.count(finished)
