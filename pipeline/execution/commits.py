"""When finished rows are committed as a part, and how a part is written."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from pipeline.execution.chain import by_step
from pipeline.store import schema
from pipeline.store.output import Output, OutputOptions
from pipeline.store.versions import PartFormat
from stages.core.record import Record
from stages.core.units import MIB
from stages.io.retry import with_retries

T = TypeVar("T")
COMMIT_SECONDS = 20
_CURRENT = PartFormat()
_PART_BYTES = 64 * MIB
_PART_ROWS = 4096  # a writer holds a part as Python objects, at several times its size


class PartBuffer(Generic[T]):
    """Holds finished blocks, or references to them, until they are worth a part."""

    def __init__(self, run_id: str, block_rows: int) -> None:
        self.parts = 0  # taken so far
        self.blocks: list[T] = []
        self._run_id = run_id
        self._most_blocks = _PART_ROWS // block_rows
        self._bytes = 0
        self._deadline = 0.0

    def add(self, block: T, size: int) -> None:
        if not self.blocks:
            self._deadline = time.monotonic() + COMMIT_SECONDS
        self.blocks.append(block)
        self._bytes += size

    @property
    def due(self) -> bool:
        full = self._bytes >= _PART_BYTES or len(self.blocks) >= self._most_blocks
        return bool(self.blocks) and (full or time.monotonic() >= self._deadline)

    def take(self) -> tuple[str, list[T]]:
        """The next part's name, and its blocks."""
        blocks, self.blocks, self._bytes = self.blocks, [], 0
        self.parts += 1
        return f"part-{self._run_id}-{self.parts:05}", blocks


class Target(NamedTuple):
    """Where one step's rows go."""

    output: Output
    options: OutputOptions
    format: PartFormat


def write_parts(targets: list[Target], name: str, records: list[Record]) -> float:
    """Earlier steps first, so that no stored row was made from a reply that a kill has lost."""
    steps = sorted(by_step(records).items())
    return sum(write_part(targets[n].output, targets[n].options, name, own, targets[n].format) for n, own in steps)


def write_part(
    output: Output, options: OutputOptions, name: str, records: list[Record], form: PartFormat = _CURRENT
) -> float:
    """Returns the seconds that it took. A retry has the same name and the same rows, so it doubles nothing."""
    start = time.perf_counter()
    records = sorted(records, key=lambda record: record.id)

    async def write() -> None:
        if results := [schema.data_row(record, options) for record in records if not record.failure]:
            for part in form.outdated if form.outdated and output.exists(form.outdated[-1]) else ():
                output.remove(part)
            output.write_part("data", name, results, form.columns)
        if failures := [schema.error_row(record) for record in records if record.failure and not record.skipped]:
            output.write_part("errors", name, failures, schema.ERRORS)
        if skipped := [schema.error_row(record) for record in records if record.skipped]:
            output.write_part("skipped", name, skipped, schema.SKIPPED)

    with ThreadPoolExecutor(1, "write") as thread:  # the caller's may be in an event loop, as a notebook's is
        thread.submit(asyncio.run, with_retries(write, retries=4, backoff=0.5, max_wait=5)).result()
    return time.perf_counter() - start
