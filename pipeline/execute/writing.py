"""When finished rows are committed as a part, and how a part is written."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from pipeline.execute.row import ActiveRow
from pipeline.store import schema
from pipeline.store.files import LIVE, Output, OutputOptions
from pipeline.store.manifest import prefix_of
from pipeline.store.parts import add_part
from stages.core.units import MIB
from stages.io.retry import with_retries

COMMIT_SECONDS = 20
_PART_BYTES = 64 * MIB
_PART_ROWS = 4096  # a writer holds a part as Python objects, at several times its size


class PartBuffer:
    """Holds finished blocks, or references to them, until they are worth a part."""

    def __init__(self, names: Iterator[str]) -> None:
        self.blocks: list[Any] = []
        self._names = names
        self._bytes = self._rows = 0
        self._deadline = 0.0

    def add(self, block: Any, size: int, rows: int = 1) -> None:
        if not self.blocks:
            self._deadline = time.monotonic() + COMMIT_SECONDS
        self.blocks.append(block)
        self._bytes, self._rows = self._bytes + size, self._rows + rows

    @property
    def due(self) -> bool:
        full = self._bytes >= _PART_BYTES or self._rows >= _PART_ROWS
        return bool(self.blocks) and (full or time.monotonic() >= self._deadline)

    def take(self) -> tuple[str, list[Any]]:
        """The next part's name, and its blocks."""
        blocks, self.blocks, self._bytes, self._rows = self.blocks, [], 0, 0
        return next(self._names), blocks


class Written(NamedTuple):
    seconds: float
    parts: list[str]
    has_results: bool


class PartWriter(NamedTuple):
    output: Output
    options: OutputOptions
    steps: list[str]

    def write(self, name: str, rows: list[ActiveRow], aside: bool) -> Written:
        """A retry has the same name and the same rows, so it doubles nothing."""
        start, rows = time.perf_counter(), sorted(rows, key=lambda row: row.id)

        async def write() -> Written:
            parts, has_results = [], False
            for step in self.steps:  # earlier ones first, so that no stored row was made from a reply that a kill lost
                records = [row.records[step] for row in rows if step in row.records]
                for status in LIVE:
                    if own := [record for record in records if schema.status_of(record) == status]:
                        cells = (schema.error_row(r) if r.failure else schema.data_row(r, self.options) for r in own)
                        parts.append(add_part(self.output, prefix_of(step), status, name, cells, aside))
                        has_results |= status == "result"
            return Written(time.perf_counter() - start, parts, has_results)

        with ThreadPoolExecutor(1, "write") as thread:  # the caller's may be in an event loop, as a notebook's is
            return thread.submit(asyncio.run, with_retries(write, retries=4, backoff=0.5, max_wait=5)).result()
