"""A shard's rows that need doing, and reading them as records."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.sources.options import ReadOptions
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
    failed_before: Keys = field(default_factory=lambda: keys_of([]))  # sorted: those of them that are retries
    skip: int = 0  # rows ahead of the first to do


def read_records(work: Work, reading: ReadOptions) -> Iterator[Record]:
    compose = Compose(reading.input, reading.prompt)
    left = len(work.keys)
    for row_id, row in read_shard(work.shard, reading, work.skip):
        if not contains(work.keys, key := key_of(row_id)):
            continue
        record = Record(row_id, generation=row.generation, fingerprint=fingerprint_of(row, reading.input))
        record.failed_before = contains(work.failed_before, key)
        if row.error:
            record.fail("read", row.error)
        else:
            try:
                compose(record, row.columns, resolve(reading.input.image_root or row.file.folder))
            except RowError as error:
                record.fail(compose.name, error)
        yield record
        if not (left := left - 1):
            return
