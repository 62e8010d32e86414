"""The `input` section."""

from typing import Annotated, Literal

from pydantic import Field

from stages.chat.compose import ColumnOptions
from stages.core.cache import MIB

Format = Literal["images", "csv", "tsv", "jsonl", "json", "urls", "parquet", "webdataset"]


class InputOptions(ColumnOptions):
    path: str | Annotated[list[str], Field(min_length=1)]
    format: Literal["auto"] | Format = "auto"
    limit: int | None = Field(None, ge=1)
    delimiter: str | None = Field(None, pattern=r'^[^"\r\n]$')
    quotes: bool = True
    header: list[str] | None = Field(None, min_length=1)
    skip_lines: int = Field(0, ge=0)
    max_line_length: int = Field(128 * MIB, ge=1, lt=2**31)
    max_nesting: int = Field(64, ge=1, le=300)

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path
