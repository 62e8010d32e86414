"""The `input` section."""

from typing import Annotated, Literal

from pydantic import Field

from stages.compose import ColumnOptions

Format = Literal["images", "jsonl", "parquet"]


class InputOptions(ColumnOptions):
    path: str | Annotated[list[str], Field(min_length=1)]
    format: Literal["auto"] | Format = "auto"
    limit: int | None = Field(None, ge=1)

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path
