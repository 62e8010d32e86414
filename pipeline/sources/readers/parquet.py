"""Parquet tables."""

from collections.abc import Iterator

import pyarrow.parquet as pq

from pipeline.sources.options import ReadOptions
from pipeline.sources.row import File, Row
from stages.core.units import MIB

_BATCH_BYTES = 16 * MIB


def read_parquet(file: File, reading: ReadOptions) -> Iterator[Row]:
    with file.open() as stream:
        table = pq.ParquetFile(stream, buffer_size=4 * MIB, pre_buffer=False)
        number = 0
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            rows = min(1024, max(1, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            for batch in table.iter_batches(rows, row_groups=[index], use_threads=False):
                for columns in batch.to_pylist(maps_as_pydicts="lossy"):
                    number += 1
                    yield Row(file, f"{file.name}#row={number}", columns)
