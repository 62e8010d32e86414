"""The output folder, on any fsspec store. A file appears in it whole or not at all."""

import errno
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, Literal, get_args

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import Field

from pipeline.errors import RunFailedError
from pipeline.store.row_groups import write_rows, write_tables
from stages.core.errors import UsageError, first_line
from stages.core.options import Options
from stages.io.address import info_of, locate, redact, redact_address, resolve, scheme_of, store_errors
from stages.io.atomic import atomic_write

Folder = Literal["data", "errors", "skipped", "replaced"]
# A placeholder in a folder with no rows, since DuckDB and others fail on a pattern that matches no file.
EMPTY = "empty.parquet"
LOCKS, INDEX = ".locks", ".index"
LAST_SCORING = ".last-scoring.json"
SCORES, ROW_SCORES, REPORT, COMPARISON = "scores.json", "scores.parquet", "report.html", "comparison.html"
RUN_ID = r"\d{8}T\d{6}-[0-9a-f]{6}"
_PART = re.compile(rf"(?:data|errors|skipped|replaced)/(?:part|merged)-({RUN_ID})(?:-\d+)+\.parquet")
_UPLOADED = "/runtime_resources/working_dir_files/"  # where Ray unpacks a job's folder, and later deletes it
_TEMPORARY = re.compile(r"\.draft-[0-9a-f]{32}")


def run_of(part: str) -> str | None:
    """The run that wrote a part. None for a name that panscan does not give."""
    return match[1] if (match := _PART.fullmatch(part)) else None


def is_read_only(error: BaseException | None) -> bool:
    return isinstance(error, PermissionError) or (isinstance(error, OSError) and error.errno == errno.EROFS)


def is_part(name: str) -> bool:
    folder, _, file = name.partition("/")
    if folder in ("skipped", "replaced"):
        return bool(run_of(name))
    return file.endswith(".parquet") and not file.startswith(".") and file != EMPTY


def writable_output(path: str) -> "Output":
    if _UPLOADED in (output := Output(path)).address:
        raise UsageError(
            f"output.path: {path} lies in the job's uploaded folder, which Ray deletes; "
            "give an absolute path that all nodes share, or a URL such as s3://bucket/folder"
        )
    return output


class OutputOptions(Options):
    path: str = Field(min_length=1)
    images: Literal["reference", "embed"] = "reference"
    token_ids: bool = False
    compact: bool = True


class Output:
    def __init__(self, path: str, claim: str | None = None) -> None:
        """With a `claim`, it is changed only while that file of `pipeline.store.lock` is there."""
        self.claim = claim
        self.live: dict[str, Any] = {}  # how the run is going, which each renewal of the claim publishes
        self.address = resolve(path).rstrip("/")
        self.local = scheme_of(self.address) == "file"
        self._existed = self.local and os.path.isdir(self.address)
        try:
            self._store, self._root = locate(self.address)
        except (ImportError, ValueError) as error:
            raise UsageError(f"cannot open {self}: {first_line(error)}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the store for itself."""
        return Output, (self.address, self.claim)

    def __str__(self) -> str:
        return redact_address(self.address)

    def holds(self, address: str) -> bool:
        """Whether this is one of the output's own files or folders."""
        names = (*get_args(Folder), "runs", "run.json", SCORES, ROW_SCORES)
        return f"{address}/".startswith(tuple(f"{self.address}/{name}/" for name in names))

    def exists(self, name: str) -> bool:
        return self.info(name) is not None

    def info(self, name: str) -> dict[str, Any] | None:
        return info_of(self._store, f"{self._root}/{name}")

    def read(self, name: str) -> bytes | None:
        try:
            with store_errors():
                return self._store.cat_file(f"{self._root}/{name}")
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except OSError as error:
            raise UsageError(f"cannot read {self}: {redact(first_line(error))}") from None

    def read_range(self, name: str, start: int, end: int) -> bytes:
        with store_errors():
            content = self._store.cat_file(f"{self._root}/{name}", start=start, end=end) if end > start else b""
        if len(content) != end - start:
            raise RunFailedError(f"{self}/{name} is cut short; delete it, and run the job again")
        return content

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)

    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        if self.local:
            self._check_claim()  # before any folder is made
        # Outside the folders that readers list. `remove_temporary_files` takes only those of a run.
        folder = f"{self._root}/{name.partition('/')[0]}" if name.startswith((LOCKS, INDEX)) else self._root
        temporary = f"{folder}/.{'draft' if self.claim else 'saving'}-{uuid.uuid4().hex}"
        return atomic_write(f"{self.address}/{name}", temporary, durable=True, before_publish=self._check_claim)

    def remove(self, name: str) -> None:
        self._check_claim()
        with suppress(FileNotFoundError), store_errors():
            self._store.rm_file(f"{self._root}/{name}")

    def remove_temporary_files(self) -> None:
        for name in self.listing(""):
            if _TEMPORARY.fullmatch(name):
                self.remove(name)

    def remove_empty_folders(self) -> None:
        """So that a run that was refused leaves nothing."""
        if self.local:
            with suppress(OSError):
                os.rmdir(f"{self._root}/{LOCKS}")
                if not self._existed:
                    os.rmdir(self._root)

    def listing(self, folder: str) -> dict[str, dict[str, Any]]:
        """Each name, with what the store knows of its file."""
        try:
            with store_errors():
                found = self._store.ls(f"{self._root}/{folder}".rstrip("/"), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise UsageError(f"cannot list {self}: {redact(first_line(error))}") from None
        return {info["name"].rpartition("/")[2]: info for info in sorted(found, key=lambda info: info["name"])}

    def parts(self, folder: Folder) -> list[str]:
        return list(self.sizes(folder))

    def sizes(self, folder: Folder) -> dict[str, int]:
        sizes = {f"{folder}/{name}": info["size"] for name, info in self.listing(folder).items()}
        return {part: size for part, size in sizes.items() if is_part(part)}

    def _check_claim(self) -> None:
        if self.claim and not self.exists(self.claim):
            raise RunFailedError(
                f"its lock on {self} is gone: another run took over, or a node cannot reach the folder"
            )

    def write_part(self, folder: Folder, name: str, rows: Iterable[dict[str, Any]], schema: pa.Schema) -> None:
        with self.writing(f"{folder}/{name}.parquet") as file:
            write_rows(file, rows, schema)
        self.remove(f"{folder}/{EMPTY}")

    def clear(self, folder: Folder, schema: pa.Schema) -> None:
        self.remove_parts(folder, self.parts(folder), schema)

    def remove_parts(self, folder: Folder, parts: list[str], schema: pa.Schema) -> None:
        """Leaves the empty placeholder, if no part stays."""
        if set(self.parts(folder)) <= set(parts):
            with self.writing(f"{folder}/{EMPTY}") as file:
                write_tables(file, [schema.empty_table()], schema)
        for part in parts:
            self.remove(part)

    @contextmanager
    def reading(self, name: str) -> Iterator[IO[bytes]]:
        with self._store.open(f"{self._root}/{name}", "rb") as stream:
            yield stream

    def batches(self, part: str, columns: list[str] | None = None, rows: int = 8192) -> Iterator[pa.RecordBatch]:
        with self.parquet(part) as file:
            for group in range(file.num_row_groups):  # a batch over several could have any size
                yield from file.iter_batches(rows, [group], columns, use_threads=False)

    @contextmanager
    def parquet(self, part: str) -> Iterator[pq.ParquetFile]:
        try:
            with self.reading(part) as stream:
                # Pre-buffering leaves Python's buffers with Arrow's threads, which abort an exiting interpreter.
                yield pq.ParquetFile(stream, pre_buffer=False)
        except pa.ArrowInvalid as error:
            raise UsageError(
                f"{self}/{part} is damaged ({first_line(error)}); delete it, and run the job again"
            ) from None

    def find(self, folder: Folder, row_id: str) -> dict[str, Any] | None:
        for part in self.parts(folder):
            if any(pc.index(batch["id"], row_id).as_py() >= 0 for batch in self.batches(part, ["id"], 2**16)):
                found = (batch.filter(pc.equal(batch["id"], row_id)) for batch in self.batches(part, rows=1024))
                return next(filter(len, found)).to_pylist()[0]
        return None

    def rows(self, folder: Folder, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
        heavy = columns is None or "images" in columns
        for part in self.parts(folder):
            for batch in self.batches(part, columns, 64 if heavy else 8192):
                yield from batch.to_pylist()
