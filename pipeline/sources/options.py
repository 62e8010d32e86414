"""The `input` section, and what else reading a row depends on."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from pipeline.sources.table import FORMATS
from stages.chat.compose import ColumnOptions
from stages.chat.prompt import PromptOptions
from stages.core.generation import GenerationOptions
from stages.core.units import MIB


class InputOptions(ColumnOptions):
    path: str | Annotated[list[str], Field(min_length=1)]
    format: Literal["auto", *FORMATS] = "auto"  # type: ignore[valid-type]
    config: str | None = Field(None, min_length=1)
    split: str | None = Field(None, min_length=1)
    sheet: str | None = Field(None, min_length=1)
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


@dataclass(frozen=True)
class ReadOptions:
    input: InputOptions
    prompt: PromptOptions
    generation: GenerationOptions  # the defaults for a row that brings settings of its own
    max_image_bytes: int
    kept_columns: dict[
        str, str
    ]  # those that are read back from a row's stored `input`, each with the key that names it

    @property
    def named_columns(self) -> set[str]:
        """The input's columns that sections other than `input` name."""
        return self.prompt.columns() - {"row"} | self.kept_columns.keys()
