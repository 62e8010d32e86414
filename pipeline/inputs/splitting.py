"""Cuts large tables into spans, so that many tasks can read one. A row's id is the same as in the whole file."""

import math
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.inputs.options import InputOptions
from pipeline.inputs.readers.json_rows import holds_lines
from pipeline.inputs.readers.text import opened
from pipeline.inputs.readers.urls import holds_urls
from pipeline.inputs.row import CODECS, File, Shard
from pipeline.inputs.table import FORMATS
from stages.core.errors import UsageError, first_line
from stages.core.units import MIB
from stages.io.address import is_web, locate, redact, redact_address, stamp_of

SPAN_BYTES = 16 * MIB  # of lines
SPAN_ROWS = 2**17  # of parquet
_PARQUET_BYTES = 128 * MIB


def size_of(shard: Shard) -> int:
    """In bytes, of a table. 0 where it is not known."""
    if FORMATS[shard.format].files_per_shard > 1:
        return 0
    return int(size) if (size := _stamped(shard.files[0]).stamp.partition(" ")[0]).isdecimal() else 0


def split(shard: Shard, options: InputOptions) -> list[Shard]:
    """Each table's file gets its stamp too."""
    if FORMATS[shard.format].files_per_shard > 1:
        return [shard]
    shard = replace(shard, files=[file := _stamped(shard.files[0])])
    size, spans = size_of(shard), []
    try:
        if shard.format == "parquet" and size:
            spans = list(_row_spans(file))
        elif size > SPAN_BYTES and _is_plain_lines(shard, options):
            with opened(file, options.encoding) as text:
                file = replace(file, encoding=text.encoding)
            if b"\n".decode(text.encoding, "ignore") == "\n":  # in UTF-16, that byte is also half of other letters
                spans = [(start, min(start + SPAN_BYTES, size)) for start in range(0, size, SPAN_BYTES)]
    except (OSError, UnicodeError, pa.ArrowException) as error:
        name = redact_address(file.address)
        raise UsageError(f"cannot read {name} as {shard.format}: {redact(first_line(error))}") from None
    return [Shard(shard.format, [replace(file, span=span)]) for span in spans] if len(spans) > 1 else [shard]


def _stamped(file: File) -> File:
    if file.stamp or is_web(file.address):
        return file
    store, path = locate(file.address)
    try:
        return replace(file, stamp=stamp_of(store.info(path)))
    except OSError:  # its reader will say why
        return file


def _is_plain_lines(shard: Shard, options: InputOptions) -> bool:
    if (file := shard.files[0]).name.rpartition(".")[2].lower() in CODECS:
        return False
    if shard.format == "urls":
        return holds_urls(file, options)
    return shard.format in ("jsonl", "json") and holds_lines(file, options)


def _row_spans(file: File) -> Iterator[tuple[int, int]]:
    """Small row groups go together, and a large one is cut."""
    with file.open() as stream:
        metadata = pq.read_metadata(stream)
    start = end = 0
    load = 0.0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        share = max(group.num_rows / SPAN_ROWS, group.total_byte_size / _PARQUET_BYTES)
        pieces, first = min(math.ceil(share), max(1, group.num_rows)) or 1, end
        for piece in range(1, pieces + 1):
            end, load = first + group.num_rows * piece // pieces, load + share / pieces
            if load > 0.5 and end > start:
                yield start, end
                start, load = end, 0
    if end > start:
        yield start, end
