"""`OUTPUT/.index/`: the latest input's ids in their order, and a run's lists of work. All of it can be made again."""

import hashlib
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, ValidationError

from pipeline.store.files import INDEX, Output, Part

CATALOG = f"{INDEX}/catalog.json"
_OURS = re.compile(r"[a-z]+-[0-9a-f-]{16,}(\.parquet|\.json)?")


class IndexFile(BaseModel):
    """Of one shard of the input."""

    name: str = Field(pattern=rf"^\{INDEX}/[\w.-]+$")
    size: int
    place: str  # a hash of where the shard lies
    made_from: str | None  # a hash of all that its rows depend on, if a later run may go by that
    lines: int  # of its span
    statistics: dict[str, Any]

    def part(self, output: Output) -> Part:
        return Part(output, self.name, self.size)


class Catalog(BaseModel):
    files: list[IndexFile] = []  # in the input's order

    @classmethod
    def parse(cls, content: bytes | None) -> "Catalog":
        try:
            return cls.model_validate_json(content or b"")
        except ValidationError:  # there is none, or it is damaged
            return cls()

    def intact(self, output: Output) -> list[IndexFile]:
        sizes = {f"{INDEX}/{name}": info["size"] for name, info in output.listing(INDEX).items()}
        return [file for file in self.files if sizes.get(file.name) == file.size]


def add_file(output: Output, kind: str, rows: pa.Table) -> Part:
    """It is named by its content, so that a retried task, or a later run, changes no file under a reader."""
    pq.write_table(rows, stream := pa.BufferOutputStream(), compression="zstd", use_dictionary=False)
    content = stream.getvalue().to_pybytes()
    output.write(name := f"{INDEX}/{kind}-{hashlib.sha256(content).hexdigest()[:32]}.parquet", content)
    return Part(output, name, len(content))


@contextmanager
def fence(output: Output) -> Iterator[Output]:
    """The output, for a process that must write nothing after this block, even if it cannot be ended."""
    output.write(name := f"{INDEX}/fence-{uuid.uuid4().hex}", b"open")
    try:
        yield output.fenced_by(name)
    finally:
        output.remove(name)


def clean_up(output: Output) -> None:
    """Leaves the files of the catalog."""
    kept = {file.name for file in Catalog.parse(output.read(CATALOG)).files}
    for name in filter(_OURS.fullmatch, output.listing(INDEX)):
        if f"{INDEX}/{name}" not in kept:
            output.remove(f"{INDEX}/{name}")
