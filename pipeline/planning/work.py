"""The read stage: a shard's unfinished rows, as small blocks of records."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.config.model import Config
from pipeline.execution.block import Block
from pipeline.execution.grouping import grouped
from pipeline.sources.reading import read_shard
from pipeline.sources.row import Shard
from pipeline.store.fingerprint import fingerprint_of
from pipeline.store.id_index import Keys, contains, key_of, keys_of
from stages.chat.compose import Compose
from stages.core.errors import RowError
from stages.core.record import Record
from stages.io.address import resolve


@dataclass(frozen=True)
class Work:
    shard: Shard
    keys: Keys  # sorted: the rows to do. One that was added since the survey waits for the next run.
    failed_before: Keys = field(default_factory=lambda: keys_of([]))  # sorted: those of them that are tried again
    skip: int = 0  # rows ahead of the first to do


def read_blocks(work: Work, config: Config, block_rows: int) -> Iterator[Block]:
    """The same blocks on every call, as Ray needs for a retry."""
    start = time.perf_counter()
    for records in grouped(read_records(work, config), block_rows):
        block = Block(records)
        block.readings.seconds["read"] = time.perf_counter() - start
        yield block
        start = time.perf_counter()


def read_records(work: Work, config: Config) -> Iterator[Record]:
    compose = Compose(config.input, config.prompt)
    left = len(work.keys)
    for row_id, row in read_shard(work.shard, config, work.skip):
        if not contains(work.keys, key := key_of(row_id)):
            continue
        record = Record(row_id, generation=row.generation, fingerprint=fingerprint_of(row, config.input))
        record.failed_before = contains(work.failed_before, key)
        if row.error:
            record.fail("read", row.error)
        else:
            try:
                compose(record, row.columns, resolve(config.input.image_root or row.file.folder))
            except RowError as error:
                record.fail(compose.name, error)
        yield record
        if not (left := left - 1):
            return
