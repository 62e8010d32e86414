"""The output folder, on any fsspec store. A file appears in it whole or not at all."""

import copy
import errno
import os
import re
import uuid
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from pipeline.errors import RunFailedError
from stages.core.errors import UsageError, first_line
from stages.core.options import Options
from stages.io.address import info_of, locate, redact, redact_address, resolve, scheme_of, store_errors
from stages.io.atomic import atomic_write, move, remove
from stages.io.patience import in_force

# What became of a row in a step. A result that is out of date is `replaced`.
Status = Literal["result", "error", "skip", "not_run", "replaced"]
FOLDERS: dict[Status, str] = {"result": "data", "error": "errors", "skip": "skipped", "replaced": "replaced"}
LIVE: tuple[Status, ...] = ("result", "error", "skip")  # an id is in at most one of their folders
# A placeholder in a folder with no rows, since DuckDB and others fail on a pattern that matches no file.
EMPTY = "empty.parquet"
LOCKS, INDEX, STAGING = ".locks", ".index", ".staging"
MANIFEST, LAST_SCORING = "run.json", ".last-scoring.json"
SCORES, ROW_SCORES, REPORT, COMPARISON = "scores.json", "scores.parquet", "report.html", "comparison.html"
RUN_ID = r"\d{8}T\d{6}-[0-9a-f]{6}"
_PART = re.compile(rf"(?:part|merged)-({RUN_ID})(?:-\d+)+\.parquet")
_UPLOADED = "/runtime_resources/working_dir_files/"  # where Ray unpacks a job's folder, and later deletes it
_TEMPORARY = re.compile(r"\.draft-[0-9a-f]{32}")


class UnreadableError(UsageError):
    """A listed file is damaged, or has gone."""


def run_of(name: str) -> str | None:
    """The run that wrote a part. None for a name that panscan does not give."""
    return match[1] if (match := _PART.fullmatch(name.rpartition("/")[2])) else None


def is_read_only(error: BaseException | None) -> bool:
    return isinstance(error, PermissionError) or (isinstance(error, OSError) and error.errno == errno.EROFS)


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
    def __init__(self, path: str, lease: str | None = None) -> None:
        """With a `lease`, it is changed only while that file of `pipeline.store.lock` is there."""
        self.lease, self.fence = lease, ""
        self.progress: dict[str, Any] = {}  # how the run is going, which the lease's heartbeat publishes
        self.address = resolve(path).rstrip("/")
        self.local = scheme_of(self.address) == "file"
        self._existed = self.local and os.path.isdir(self.address)
        try:
            self._store, self._root = locate(self.address)
        except (ImportError, ValueError) as error:
            raise UsageError(f"cannot open {self}: {first_line(error)}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the store for itself, and waits for stores as this one does."""
        return Output, (self.address, self.lease), {"fence": self.fence, "_patience": in_force()}

    def fenced_by(self, name: str) -> "Output":
        """One that is changed only while that file is there too."""
        (fenced := copy.copy(self)).fence = name
        return fenced

    def __str__(self) -> str:
        return redact_address(self.address)

    def holds(self, address: str, prefixes: Iterable[str] = ()) -> bool:
        """Whether this is one of the output's own files or folders, or of those of the steps at `prefixes`."""
        names = (*FOLDERS.values(), "runs", MANIFEST, SCORES, ROW_SCORES)
        return f"{address}/".startswith(
            tuple(f"{self.address}/{at}{name}/" for at in ("", *prefixes) for name in names)
        )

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
            content = self._store.cat_file(f"{self._root}/{name}", start=start, end=end)
        if len(content) != end - start:
            raise OSError("it is shorter than it should be")
        return content

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)

    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        if self.local:
            self._check_lease()  # before any folder is made
        # Outside the folders that readers list. `remove_drafts` takes only those of a run.
        folder = f"{self._root}/{LOCKS}" if name.startswith(LOCKS) else self._root
        temporary = f"{folder}/.{'draft' if self.lease else 'saving'}-{uuid.uuid4().hex}"
        return atomic_write(f"{self.address}/{name}", temporary, durable=True, before_publish=self._check_lease)

    def move(self, source: str, target: str) -> None:
        move(f"{self.address}/{source}", f"{self.address}/{target}", self._check_lease)

    def remove(self, name: str) -> None:
        remove(self._store, f"{self._root}/{name}", self._check_lease)

    def remove_drafts(self) -> None:
        """Those that killed writers left."""
        for name in filter(_TEMPORARY.fullmatch, self.listing("")):
            self.remove(name)

    def remove_empty_folders(self) -> None:
        """So that a run that was refused leaves nothing."""
        for folder in (LOCKS, INDEX, STAGING, *[""] * (not self._existed)) if self.local else ():
            with suppress(OSError):
                os.rmdir(f"{self._root}/{folder}")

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

    def open(self, name: str) -> IO[bytes]:
        """It reads no further than it is asked to, since a query wants few of a part's columns."""
        with store_errors():
            return self._store.open(f"{self._root}/{name}", "rb", cache_type="none")

    def _check_lease(self) -> None:
        if not all(map(self.exists, filter(None, (self.lease, self.fence)))):
            raise RunFailedError(
                f"its lock on {self} is gone: another run took over, or a node cannot reach the folder"
            )


class Part(NamedTuple):
    """A parquet file of an output. Its content never changes under its name."""

    output: Output
    name: str
    size: int

    def __str__(self) -> str:
        return f"{self.output}/{self.name}"

    def unreadable(self, error: Exception) -> UnreadableError:
        if isinstance(error, OSError) and (error.errno or error.__cause__ or isinstance(error, FileNotFoundError)):
            return UnreadableError(f"cannot read {self}: {redact(first_line(error))}")
        return UnreadableError(f"{self} is damaged ({first_line(error)}); delete it, and run the job again")

    @contextmanager
    def parquet(self) -> Iterator[pq.ParquetFile]:
        try:
            with self.output.open(self.name) as stream:
                # Pre-buffering leaves Python's buffers with Arrow's threads, which abort an exiting interpreter.
                yield pq.ParquetFile(stream, pre_buffer=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise self.unreadable(error) from None

    def batches(self, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        with self.parquet() as file:
            for group in range(file.num_row_groups):  # a batch over several could have any size
                yield from file.iter_batches(8192, [group], columns, use_threads=False)

    def take(self, numbers: list[int], columns: list[str]) -> Iterator[dict[str, Any]]:
        """The rows at these rising positions."""
        with self.parquet() as file:
            end = 0
            for group in range(file.num_row_groups):
                start, end = end, end + file.metadata.row_group(group).num_rows
                if own := numbers[bisect_left(numbers, start) : bisect_left(numbers, end)]:
                    rows = file.read_row_group(group, columns, use_threads=False)
                    yield from rows.take([number - start for number in own]).to_pylist()
