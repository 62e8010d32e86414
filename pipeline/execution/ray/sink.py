"""The write stage. The driver gathers references to finished blocks, and writer actors commit them as parts."""

import time
from typing import Any

import pyarrow as pa
import ray

from pipeline.execution.block import Block
from pipeline.execution.commits import PartBuffer, Target, write_parts
from pipeline.execution.context import Counted, Execution, counted
from pipeline.planning.resources import ResourcePlan
from stages.core.meter import Status

_STATUS_SECONDS = 0.5
STARTING = Status("starting the actors")


class Writer:
    """An actor, since Ray ends idle task workers, and each new one spends two seconds on its imports."""

    def __init__(self, targets: list[Target]) -> None:
        self._targets = targets
        self._statuses: dict[tuple[str, str], Status] = {}  # by stage and actor

    def count(self, table: pa.Table) -> Counted:
        block = Block.from_arrow(table)
        return counted(block.records, block.readings)

    def write(self, name: str, *tables: pa.Table) -> float:
        records = [record for table in tables for record in Block.from_arrow(table).records]
        return write_parts(self._targets, name, records)

    def report(self, actor: tuple[str, str], status: Status) -> None:
        """The first writer also gathers the other actors' statuses, which saves a process."""
        self._statuses[actor] = status

    def statuses(self) -> list[Status]:
        has_engine = any(stage == "generate" for stage, _ in list(self._statuses))
        return [*self._statuses.values(), *([] if has_engine else [STARTING])]


class Sink:
    def __init__(self, execution: Execution, plan: ResourcePlan) -> None:
        self._execution = execution
        # They ask for no CPU, because the actors and the readers may hold them all.
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, max_concurrency=4)(Writer)
        self._writers = [actor.remote(execution.targets) for _ in range(plan.readers // 2)]
        self.status_board = self._writers[0]
        self.commits = 0  # parts that are written
        self._buffer = PartBuffer[Any](execution.run.manifest.run_id, plan.block_rows)
        self._counting: list[Any] = []
        self._writing: list[Any] = []
        self._statuses = self.status_board.statuses.remote()
        self._statuses_due = 0.0

    def add(self, block: Any, size: int) -> None:
        self._buffer.add(block, size)
        if self._buffer.due:
            self._commit()
        self._counting.append(self._writer.count.remote(block))

    def poll(self) -> None:
        if self._buffer.due:
            self._commit()
        self._collect(timeout=0)
        if time.monotonic() >= self._statuses_due and ray.wait([self._statuses], timeout=0)[0]:
            self._execution.progress.statuses = ray.get(self._statuses)
            self._statuses, self._statuses_due = self.status_board.statuses.remote(), time.monotonic() + _STATUS_SECONDS

    @property
    def full(self) -> bool:
        """Backpressure, for when the store is slow."""
        return len(self._writing) > 8

    def flush(self, timeout: float) -> bool:
        """Commits what it holds. Returns whether all was written in time."""
        self._commit()
        self._collect(timeout)
        return not self._writing and not self._counting

    def close(self) -> None:
        for writer in self._writers:
            ray.kill(writer)

    @property
    def _writer(self) -> Any:
        return self._writers[self._buffer.parts % len(self._writers)]

    def _commit(self) -> None:
        if self._buffer.blocks:
            name, blocks = self._buffer.take()
            self._writing.append(self._writer.write.remote(name, *blocks))

    def _collect(self, timeout: float) -> None:
        written, self._writing = ray.wait(self._writing, num_returns=len(self._writing), timeout=timeout)
        self._execution.run.tally.readings.seconds["write"] += sum(ray.get(written))
        self.commits += len(written)
        tallied, self._counting = ray.wait(self._counting, num_returns=len(self._counting), timeout=timeout)
        for finished in ray.get(tallied):
            self._execution.count(finished)
