"""The write stage. The driver gathers references to finished blocks, and writers commit them as parts."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from pipeline.execution.block import Block
from pipeline.monitoring.circuit_breaker import CircuitBreaker, outcomes_of
from pipeline.planning.resources import ResourcePlan
from pipeline.store import schema
from pipeline.store.output import Output, OutputOptions
from stages.core.cache import MIB
from stages.core.meter import Readings

COMMIT_SECONDS = 20
_PART_BYTES = 64 * MIB
_PART_ROWS = 4096  # a writer holds a part as Python objects, at several times its size
_PAUSES = (0.5, 2, 5)  # seconds before a write is tried again


@dataclass
class Tally:
    """All that the driver learns of the rows."""

    done: int = 0
    failed: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  # a message for each cause
    readings: Readings = field(default_factory=Readings)
    outcomes: list[str] = field(default_factory=list)  # of one block, for the breaker

    def add(self, other: "Tally") -> None:
        self.done += other.done
        self.failed += other.failed
        self.causes += other.causes
        self.examples = other.examples | self.examples
        self.readings.add(other.readings)


def tally_block(table: pa.Table) -> Tally:
    block = Block.from_arrow(table)
    tally = Tally(readings=block.readings, outcomes=outcomes_of(block.records))
    for record in block.records:
        if failure := record.failure:
            cause = failure.cause
            tally.failed += 1
            tally.causes[cause] += 1
            tally.examples.setdefault(cause, f"{record.id}: {failure.message}")
        elif reply := record.reply:
            tally.done += 1
            tally.readings.counts["prompt_tokens"] += reply.token_counts[0] or 0
            tally.readings.counts["completion_tokens"] += reply.token_counts[1] or 0
            tally.readings.counts["second_tries"] += reply.tries - 1
            tally.readings.counts[f"ended_by_{reply.finish_reason}"] += 1
    return tally


def write_part(output: Output, options: OutputOptions, name: str, *tables: pa.Table) -> float:
    """Returns the seconds that it took. A retry has the same name and the same blocks, so it doubles nothing."""
    start = time.perf_counter()
    records = sorted((record for table in tables for record in Block.from_arrow(table).records), key=lambda r: r.id)
    if results := [schema.data_row(record, options) for record in records if not record.failure]:
        output.write_part("data", name, results, schema.DATA)
    if failures := [schema.error_row(record) for record in records if record.failure]:
        output.write_part("errors", name, failures, schema.ERRORS)
    return time.perf_counter() - start


class Writer:
    """An actor, since Ray ends idle task workers, and each new one spends two seconds on its imports."""

    def __init__(self, address: str, claim: str | None, options: OutputOptions) -> None:
        self._place = address, claim
        self._options = options

    def count(self, table: pa.Table) -> Tally:
        return tally_block(table)

    def write(self, name: str, *tables: pa.Table) -> float:
        output = Output(*self._place)
        for pause in _PAUSES:
            with suppress(Exception):  # each store's client has errors of its own
                return write_part(output, self._options, name, *tables)
            time.sleep(pause)
        return write_part(output, self._options, name, *tables)


class Sink:
    def __init__(
        self,
        output: Output,
        options: OutputOptions,
        run_id: str,
        tally: Tally,
        breaker: CircuitBreaker,
        plan: ResourcePlan,
    ) -> None:
        import ray

        self._ray = ray
        self._breaker = breaker
        self._run_id = run_id
        self._tally = tally
        # They ask for no CPU, because the actors and the readers may hold them all.
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, max_concurrency=4)(Writer)
        self._writers = [actor.remote(output.address, output.claim, options) for _ in range(plan.readers // 2)]
        self._part_blocks = _PART_ROWS // plan.block_rows
        self._parts = 0
        self.commits = 0  # of those parts, how many are written
        self._blocks: list[Any] = []
        self._bytes = 0
        self._due = 0.0
        self._counting: list[Any] = []
        self._writing: list[Any] = []

    def add(self, block: Any, size: int) -> None:
        if not self._blocks:
            self._due = time.monotonic() + COMMIT_SECONDS
        self._blocks.append(block)
        self._bytes += size
        if self._bytes >= _PART_BYTES or len(self._blocks) >= self._part_blocks:
            self._commit()
        self._counting.append(self._writer.count.remote(block))

    def poll(self) -> None:
        if time.monotonic() >= self._due:
            self._commit()
        self._collect(timeout=0)

    @property
    def full(self) -> bool:
        """A slow store holds the job back."""
        return len(self._writing) > 8

    def flush(self, timeout: float) -> bool:
        """Commits what it holds. Returns whether all was written in time."""
        self._commit()
        self._collect(timeout)
        return not self._writing and not self._counting

    def close(self) -> None:
        for writer in self._writers:
            self._ray.kill(writer)

    @property
    def _writer(self) -> Any:
        return self._writers[self._parts % len(self._writers)]

    def _commit(self) -> None:
        blocks, self._blocks, self._bytes = self._blocks, [], 0
        if blocks:
            self._parts += 1
            self._writing.append(self._writer.write.remote(f"part-{self._run_id}-{self._parts:05}", *blocks))

    def _collect(self, timeout: float) -> None:
        written, self._writing = self._ray.wait(self._writing, num_returns=len(self._writing), timeout=timeout)
        self._tally.readings.seconds["write"] += sum(self._ray.get(written))
        self.commits += len(written)
        counted, self._counting = self._ray.wait(self._counting, num_returns=len(self._counting), timeout=timeout)
        for tally in self._ray.get(counted):
            self._tally.add(tally)
            self._breaker.note(tally.outcomes)
