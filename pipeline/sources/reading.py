"""Streams a shard's rows, each with its id."""

import hashlib
from collections.abc import Callable, Iterator

from pipeline.sources.images import read_image
from pipeline.sources.jsonl import read_jsonl
from pipeline.sources.options import Format, InputOptions
from pipeline.sources.parquet import read_parquet
from pipeline.sources.row import File, Row, Shard
from stages.address import redact, redact_address
from stages.errors import RowError, UsageError, first_line

_READERS: dict[Format, Callable[[File, InputOptions], Iterator[Row]]] = {
    "images": read_image,
    "jsonl": read_jsonl,
    "parquet": read_parquet,
}


def read_shard(shard: Shard, options: InputOptions) -> Iterator[tuple[str, Row]]:
    for file in shard.files:
        try:
            for row in _READERS[shard.format](file, options):
                yield _id_of(row, options.id_column), row
        except (OSError, ValueError, EOFError, NotImplementedError) as error:
            name = redact_address(file.address)
            raise UsageError(f"cannot read {name} as {shard.format}: {redact(first_line(error))}") from None


def _id_of(row: Row, column: str | None) -> str:
    value = row.columns.get(column) if column else None
    if isinstance(value, list | dict):
        row.error = RowError("bad_id", f"{row.place}: the id must be text or a number")
    if value is None or value == "" or isinstance(value, list | dict):
        value = row.place
    text = (value.hex() if isinstance(value, bytes) else str(value)).encode(errors="backslashreplace").decode()
    # An id that is a signed URL loses its secret, and stays distinct.
    safe = redact(text)
    return text if safe == text else f"{safe}#{hashlib.sha256(text.encode()).hexdigest()[:16]}"
