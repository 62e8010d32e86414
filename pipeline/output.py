"""The output folder, on any fsspec store. A file appears in it whole or not at all."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from pipeline.result import RunFailedError
from pipeline.row_groups import write_rows, write_tables
from stages.address import locate, redact, redact_address, resolve, scheme_of
from stages.errors import UsageError, first_line
from stages.options import Options

Folder = Literal["data", "errors"]
# Stands in a folder that has no rows, since DuckDB and others fail on a pattern that matches no file.
_EMPTY = "empty.parquet"
LOCKS = ".locks"
MERGE_NOTE = ".merge.json"
SCORES, ROW_SCORES, REPORT, COMPARISON = "scores.json", "scores.parquet", "report.html", "comparison.html"


class OutputOptions(Options):
    path: str = Field(min_length=1)
    images: Literal["reference", "embed"] = "reference"
    token_ids: bool = False
    compact: bool = True


class Output:
    def __init__(self, path: str, claim: str | None = None) -> None:
        """With a `claim`, it is changed only while that file of `pipeline.lock` is there."""
        self.claim = claim
        self.address = resolve(path).rstrip("/")
        self._local = scheme_of(self.address) == "file"
        self._existed = self._local and os.path.isdir(self.address)
        try:
            self._store, self._root = locate(self.address)
        except (ImportError, ValueError) as error:
            raise UsageError(f"cannot open {self}: {first_line(error)}") from None

    def __str__(self) -> str:
        return redact_address(self.address)

    def holds(self, address: str) -> bool:
        """Whether this is one of the output's own files or folders."""
        return f"{address}/".startswith(
            tuple(f"{self.address}/{name}/" for name in ("data", "errors", "runs", "run.json", SCORES, ROW_SCORES))
        )

    def exists(self, name: str) -> bool:
        self._store.invalidate_cache()
        try:
            return bool(self._store.info(f"{self._root}/{name}"))  # the store's own `exists` takes any error for a no
        except (FileNotFoundError, NotADirectoryError):
            return False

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
                self._check_claim()
                self._store.put_file(staged.name, path)
            return
        self._check_claim()
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # Outside the folders that readers list. A claim's draft is kept from `remove_drafts` too.
        draft = f"{os.path.dirname(path) if name.startswith(LOCKS) else self._root}/.draft-{uuid.uuid4().hex}"
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            self._check_claim()
            os.replace(draft, path)
        finally:
            with suppress(OSError):
                os.remove(draft)

    def remove(self, name: str) -> None:
        self._check_claim()
        with suppress(FileNotFoundError):
            self._store.rm_file(f"{self._root}/{name}")

    def remove_drafts(self) -> None:
        for name in self.names(""):
            if name.startswith(".draft-"):
                self.remove(name)

    def remove_empty_folders(self) -> None:
        """So that a run that was refused leaves nothing."""
        if self._local:
            with suppress(OSError):
                os.rmdir(f"{self._root}/{LOCKS}")
                if not self._existed:
                    os.rmdir(self._root)

    def names(self, folder: str) -> dict[str, int]:
        """With their sizes."""
        self._store.invalidate_cache()
        try:
            found = self._store.ls(f"{self._root}/{folder}".rstrip("/"), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except Exception as error:  # each store's client has errors of its own
            raise UsageError(f"cannot list {self}: {redact(first_line(error))}") from None
        return dict(sorted((info["name"].rpartition("/")[2], info["size"]) for info in found))

    def parts(self, folder: Folder) -> list[str]:
        return list(self.sizes(folder))

    def sizes(self, folder: Folder) -> dict[str, int]:
        found, gone = self.names(folder), {f"{folder}/{_EMPTY}", *self.merged_away()}
        return {
            part: size
            for name, size in found.items()
            if name.endswith(".parquet") and not name.startswith(".") and (part := f"{folder}/{name}") not in gone
        }

    def merged_away(self) -> list[str]:
        """Parts that a merge has copied, and may not have removed yet."""
        note = json.loads(self.read(MERGE_NOTE) or "{}")
        return note["sources"] if note and self.exists(note["target"]) else []

    def _check_claim(self) -> None:
        if self.claim and not self.exists(self.claim):
            raise RunFailedError(
                f"its lock on {self} is gone: another run took over, or a node cannot reach the folder"
            )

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
                # Pre-buffering leaves Python's buffers with Arrow's threads, which abort an exiting interpreter.
                file = pq.ParquetFile(stream, pre_buffer=False)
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
