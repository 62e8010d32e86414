"""What readers take and give."""

from dataclasses import dataclass, field
from typing import IO, Any

from pipeline.sources.options import Format
from stages.address import locate
from stages.errors import RowError


@dataclass(frozen=True, slots=True)
class File:
    address: str  # an absolute path or a URL
    name: str  # relative to the input's folder

    @property
    def folder(self) -> str:
        return self.address.partition("?" if self.address.startswith("http") else "\0")[0].rpartition("/")[0] or "/"

    def open(self) -> IO[bytes]:
        store, path = locate(self.address)
        return store.open(path, "rb")


@dataclass(frozen=True)
class Shard:
    """What one read task reads: one table, or a run of image files."""

    format: Format
    files: list[File]


@dataclass(slots=True)
class Row:
    file: File
    place: str  # where it stands, and its id unless a column gives one
    columns: dict[str, Any] = field(default_factory=dict)
    error: RowError | None = None
