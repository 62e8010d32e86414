"""The output folder, on any fsspec store. A file appears in it whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from pipeline.row_groups import write_rows, write_tables
from stages.address import locate, redact, redact_address, resolve, scheme_of
from stages.errors import UsageError, first_line
from stages.options import Options

Folder = Literal["data", "errors"]
# Stands in a folder that has no rows, since DuckDB and others fail on a pattern that matches no file.
_EMPTY = "empty.parquet"


class OutputOptions(Options):
    path: str = Field(min_length=1)
    images: Literal["reference", "embed"] = "reference"
    token_ids: bool = False


class Output:
    def __init__(self, path: str) -> None:
        self.address = resolve(path).rstrip("/")
        self._local = scheme_of(self.address) == "file"
        try:
            self._store, self._root = locate(self.address)
        except (ImportError, ValueError) as error:
            raise UsageError(f"cannot open {self}: {first_line(error)}") from None

    def __str__(self) -> str:
        return redact_address(self.address)

    def holds(self, address: str) -> bool:
        """Whether this is one of the output's own files or folders."""
        return f"{address}/".startswith(tuple(f"{self.address}/{name}/" for name in ("data", "errors", "run.json")))

    def check_writable(self) -> None:
        try:
            self.write(".writable", b"")
            self.remove(".writable")
        except Exception as error:  # each store's client has errors of its own
            raise UsageError(f"output.path: cannot write to {self}: {redact(first_line(error))}") from None

    def read(self, name: str) -> bytes | None:
        try:
            return self._store.cat_file(f"{self._root}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:  # each store's client has errors of its own
            raise UsageError(f"cannot read {self}: {redact(first_line(error))}") from None

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        path = f"{self._root}/{name}"
        if not self._local:  # an object store shows an object only once it is complete
            with tempfile.NamedTemporaryFile() as staged:
                yield staged.file
                staged.flush()
                self._store.put_file(staged.name, path)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        draft = f"{self._root}/.draft-{uuid.uuid4().hex}"  # outside the folders that readers list
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            with suppress(OSError):
                os.remove(draft)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._store.rm_file(f"{self._root}/{name}")

    def names(self, folder: str) -> list[str]:
        self._store.invalidate_cache()
        try:
            paths = self._store.ls(f"{self._root}/{folder}".rstrip("/"), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rpartition("/")[2] for path in paths)

    def remove_drafts(self) -> None:
        for name in self.names(""):
            if name.startswith(".draft-"):
                self.remove(name)

    def parts(self, folder: Folder) -> list[str]:
        names = self.names(folder)
        return [f"{folder}/{n}" for n in names if n.endswith(".parquet") and n != _EMPTY and not n.startswith(".")]

    def write_part(self, folder: Folder, name: str, rows: Iterable[dict[str, Any]], schema: pa.Schema) -> None:
        with self.writing(f"{folder}/{name}.parquet") as file:
            write_rows(file, rows, schema)
        self.remove(f"{folder}/{_EMPTY}")

    def clear(self, folder: Folder, schema: pa.Schema) -> None:
        with self.writing(f"{folder}/{_EMPTY}") as file:
            write_tables(file, [schema.empty_table()], schema)
        for part in self.parts(folder):
            self.remove(part)

    def batches(self, part: str, columns: list[str] | None = None, rows: int = 8192) -> Iterator[pa.RecordBatch]:
        try:
            with self._store.open(f"{self._root}/{part}", "rb") as stream:
                file = pq.ParquetFile(stream)
                for group in range(file.num_row_groups):  # a batch over several could have any size
                    yield from file.iter_batches(rows, [group], columns, use_threads=False)
        except pa.ArrowInvalid as error:
            raise UsageError(
                f"{self}/{part} is damaged ({first_line(error)}); delete it, and run the job again"
            ) from None

    def find(self, folder: Folder, row_id: str) -> dict[str, Any] | None:
        for part in self.parts(folder):
            if any(row_id in batch["id"].to_pylist() for batch in self.batches(part, ["id"])):
                return next(row for b in self.batches(part, rows=64) for row in b.to_pylist() if row["id"] == row_id)
        return None

    def rows(self, folder: Folder, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
        heavy = columns is None or "images" in columns
        for part in self.parts(folder):
            for batch in self.batches(part, columns, 64 if heavy else 8192):
                yield from batch.to_pylist()
