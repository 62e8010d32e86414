"""The read stage: a shard's unfinished rows, as small blocks of records."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.block import Block
from pipeline.config import Config
from pipeline.keys import Keys, key_of
from pipeline.sources.reading import read_shard
from pipeline.sources.row import Shard
from stages.address import resolve
from stages.compose import Compose
from stages.errors import RowError
from stages.lru import MIB
from stages.record import Record

_BLOCK_BYTES = 32 * MIB


@dataclass(frozen=True)
class Work:
    shard: Shard
    keys: Keys  # sorted: the rows to do. One that was added since the survey waits for the next run.


def read_blocks(work: Work, config: Config, block_rows: int) -> Iterator[Block]:
    """The same blocks on every call, as Ray needs for a retry."""
    block, size = Block(), 0
    for record in read_records(work, config):
        block.records.append(record)
        size += len(record.input) + sum(len(picture.data or b"") for picture in record.images)
        if len(block.records) == block_rows or size > _BLOCK_BYTES:
            yield block
            block, size = Block(), 0
    if block.records:
        yield block


def read_records(work: Work, config: Config) -> Iterator[Record]:
    compose = Compose(config.input, config.prompt)
    left = len(work.keys)
    for row_id, row in read_shard(work.shard, config.input):
        key = np.array([key_of(row_id)], "S16")
        if work.keys[work.keys.searchsorted(key)[0] % len(work.keys)] != key[0]:
            continue
        record = Record(row_id)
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
