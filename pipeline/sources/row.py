"""What readers take and give."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, cast

from stages.core.errors import RowError
from stages.core.generation import GenerationOptions
from stages.io.address import locate, without_query


@dataclass(frozen=True, slots=True)
class File:
    address: str  # an absolute path or a URL
    name: str  # relative to the input's folder
    stamp: str = ""  # changes with the content, for an object that a store has listed

    @property
    def folder(self) -> str:
        return without_query(self.address).rpartition("/")[0] or "/"

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        store, path = locate(self.address)
        with store.open(path, "rb") as stream:
            yield (
                cast(IO[bytes], gzip.GzipFile(fileobj=stream, mode="rb"))
                if self.name.lower().endswith(".gz")
                else stream
            )


@dataclass(frozen=True)
class Shard:
    """What one read task reads: one table, or a run of image files."""

    format: str
    files: list[File]


@dataclass(slots=True)
class Row:
    file: File
    place: str  # where it stands, and its id unless a column gives one
    columns: dict[str, Any] = field(default_factory=dict)
    error: RowError | None = None
    generation: GenerationOptions | None = None  # the row's own
    is_file: bool = False  # the row is an image file, or a page of one
    notices: tuple[str, ...] = ()
    former_id: str | None = None  # the id that panscan 0.1 gave it, if that was another
