"""Arrow's IPC files and streams, as Feather and `datasets` write them."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from pipeline.inputs.options import ReadOptions
from pipeline.inputs.row import File, Row
from stages.core.units import MIB

_BATCH_BYTES = 16 * MIB


def read_arrow(file: File, reading: ReadOptions) -> Iterator[Row]:
    with file.open() as stream:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if is_file:
            reader = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        for number, columns in enumerate(rows_in(map(_validated, batches)), 1):
            yield Row(file, f"{file.name}#row={number}", columns)


def rows_at_once(rows: int, size: int) -> int:
    """How many of so many rows and bytes to turn into Python objects together."""
    return min(1024, max(1, _BATCH_BYTES * rows // max(1, size)))


def rows_in(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), step := rows_at_once(len(batch), batch.nbytes)):
            yield from batch.slice(start, step).to_pylist(maps_as_pydicts="lossy")


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow takes a file's offsets on trust, so a damaged one would crash the process."""
    batch.validate(full=True)
    return batch
