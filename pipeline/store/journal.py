"""The write-ahead journal for changes that take several writes, so that a kill between any two is recoverable."""

from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from pipeline.store.output import Output, run_of
from stages.core.errors import UsageError


class _Note(BaseModel, extra="forbid"):
    NAME: ClassVar[str]

    @classmethod
    def load(cls, output: Output) -> Self | None:
        if (content := output.read(cls.NAME)) is None:
            return None
        try:
            return cls.model_validate_json(content)
        except ValidationError:
            raise UsageError(f"{output}/{cls.NAME} is damaged, or is not panscan's; choose another folder") from None

    def save(self, output: Output) -> None:
        output.write(self.NAME, self.model_dump_json().encode())


class Merge(_Note):
    """A compaction. Once a target exists, its sources count as deleted."""

    NAME = ".merge.json"
    target: str
    sources: list[str]
    others: dict[str, list[str]] = {}  # targets that other tasks write meanwhile

    @property
    def groups(self) -> dict[str, list[str]]:
        return {self.target: self.sources} | self.others


class Replacement(_Note):
    """A row that this run commits supersedes the result that an earlier run gave its id.

    Under `overwrite`, the run's first result supersedes all that is older, and until then its errors do not count.
    """

    NAME = ".replacement.json"
    run_id: str
    overwrite: bool

    def split(self, parts: list[str]) -> tuple[list[str], list[str]]:
        """The parts of earlier runs, and those of this one."""
        return [p for p in parts if run_of(p) != self.run_id], [p for p in parts if run_of(p) == self.run_id]
