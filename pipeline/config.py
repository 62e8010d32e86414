"""A job's settings. Each section is defined beside the code that it steers."""

from typing import Literal

from pydantic import Field

from pipeline.output import OutputOptions
from pipeline.resources import ResourceOptions
from pipeline.sources.options import InputOptions
from stages.decode import DecodeOptions
from stages.engines.options import GenerationOptions, ModelOptions
from stages.fetch import FetchOptions
from stages.options import Options
from stages.pan_and_scan import PanAndScanOptions
from stages.prompt import PromptOptions


class Config(Options):
    input: InputOptions
    prompt: PromptOptions = PromptOptions()
    model: ModelOptions
    pan_and_scan: PanAndScanOptions = PanAndScanOptions()
    generation: GenerationOptions = GenerationOptions()
    output: OutputOptions
    fetch: FetchOptions = FetchOptions()
    decode: DecodeOptions = DecodeOptions()
    resources: ResourceOptions = ResourceOptions()
    max_failed_fraction: float = Field(0.5, ge=0, le=1)
    retry: Literal["all", "retryable"] = "all"
    stop_after_failures: int = Field(200, ge=0)

    def named_columns(self) -> set[str]:
        """The input's columns that sections other than `input` name."""
        return self.prompt.columns() - {"row"}
