"""Streams a shard's rows, each with its id."""

import hashlib
import lzma
import pkgutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator

from pipeline.sources.columns import Columns
from pipeline.sources.options import ReadOptions
from pipeline.sources.row import Row, Shard
from pipeline.sources.table import FORMATS
from stages.core.errors import RowError, UsageError, first_line
from stages.io.address import redact, redact_address, redact_widely


def read_shard(shard: Shard, reading: ReadOptions, skip: int = 0) -> Iterator[tuple[str, Row]]:
    arrange, id_column = Columns(reading, shard.files[0], shard.format == "webdataset"), reading.input.id_column
    read = pkgutil.resolve_name(FORMATS[shard.format].reader)
    for file in shard.files:
        try:
            for row in read(file, reading):
                if skip:
                    skip -= 1
                    continue
                for name, value in file.partition:
                    if row.columns.get(name) is None:
                        row.columns[name] = value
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
            RuntimeError,  # as for an encrypted zip
            lzma.LZMAError,
            zipfile.BadZipFile,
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
