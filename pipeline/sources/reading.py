"""Streams a shard's rows, each with its id."""

import hashlib
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial

from pipeline.config.model import Config
from pipeline.sources.columns import Columns
from pipeline.sources.delimited import read_delimited
from pipeline.sources.images import read_image
from pipeline.sources.json_rows import read_json
from pipeline.sources.options import Format
from pipeline.sources.parquet import read_parquet
from pipeline.sources.row import File, Row, Shard
from pipeline.sources.text import read_urls
from pipeline.sources.webdataset import read_webdataset
from stages.core.errors import RowError, UsageError, first_line
from stages.io.address import redact, redact_address, redact_widely

_READERS: dict[Format, Callable[[File, Config], Iterator[Row]]] = {
    "images": read_image,
    "csv": partial(read_delimited, usual=","),
    "tsv": partial(read_delimited, usual="\t"),
    "jsonl": read_json,
    "json": read_json,
    "urls": read_urls,
    "parquet": read_parquet,
    "webdataset": read_webdataset,
}


def read_shard(shard: Shard, config: Config, skip: int = 0) -> Iterator[tuple[str, Row]]:
    arrange, id_column = Columns(config, shard.files[0], shard.format == "webdataset"), config.input.id_column
    for file in shard.files:
        try:
            for row in _READERS[shard.format](file, config):
                if skip:
                    skip -= 1
                    continue
                arrange(row)
                yield _id_of(row, id_column), row
        except MemoryError:
            raise UsageError(
                f"a row of {redact_address(file.address)} is too large for this machine's memory"
            ) from None
        except (
            OSError,
            ValueError,
            EOFError,
            OverflowError,
            NotImplementedError,
            tarfile.TarError,
            zlib.error,
        ) as error:
            name = redact_address(file.address)
            raise UsageError(f"cannot read {name} as {shard.format}: {redact(first_line(error))}") from None


def _id_of(row: Row, column: str | None) -> str:
    value = row.columns.get(column) if column else None
    if isinstance(value, list | dict):
        row.error = RowError("bad_id", f"{row.place}: the id must be text or a number")
    if value is None or value == "" or isinstance(value, list | dict):
        value = row.place
    text = (value.hex() if isinstance(value, bytes) else str(value)).encode(errors="backslashreplace").decode()
    if "://" not in text:
        return text
    row_id, former = _distinct(redact(text), text), _distinct(redact_widely(text), text)
    row.former_id = former if former != row_id else None
    return row_id


def _distinct(masked: str, text: str) -> str:
    """An id that is a signed URL loses its secret, and stays distinct."""
    return text if masked == text else f"{masked}#{hashlib.sha256(text.encode()).hexdigest()[:16]}"
