"""Parquet tables."""

from collections.abc import Iterator

import pyarrow.parquet as pq

from pipeline.inputs.options import ReadOptions
from pipeline.inputs.readers.arrow import rows_at_once, rows_in
from pipeline.inputs.row import File, Row
from stages.core.units import MIB


def read_parquet(file: File, reading: ReadOptions) -> Iterator[Row]:
    with file.open() as stream:
        table = pq.ParquetFile(stream, buffer_size=4 * MIB, pre_buffer=False)
        (first, last), end = file.span or (0, table.metadata.num_rows), 0
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            start, end = end, end + group.num_rows
            if start >= last or end <= first:
                continue
            rows = rows_at_once(group.num_rows, group.total_byte_size)
            for batch in table.iter_batches(rows, row_groups=[index], use_threads=False):
                skip = max(0, first - start)
                for number, columns in enumerate(rows_in([batch[skip : last - start]]), start + skip):
                    if not file.has_deleted(number):
                        yield Row(file, f"{file.name}#row={number + 1}", columns)
                if (start := start + len(batch)) >= last:
                    return
