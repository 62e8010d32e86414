"""A job's settings. Each section is defined beside the code that reads it."""

from typing import Literal

from pydantic import Field, model_validator

from pipeline.config.engine_keys import check_engine_keys
from pipeline.evaluation.options import EvaluationOptions
from pipeline.planning.resources import ResourceOptions
from pipeline.sources.options import InputOptions
from pipeline.store.output import OutputOptions
from stages.chat.prompt import PromptOptions
from stages.core.generation import GenerationOptions
from stages.core.options import Options
from stages.engines.options import ModelOptions
from stages.engines.table import ENGINES
from stages.media.decode import DecodeOptions
from stages.media.fetch import FetchOptions
from stages.media.pan_and_scan import PanAndScanOptions
from stages.media.video import VideoOptions


class Config(Options):
    input: InputOptions
    prompt: PromptOptions = PromptOptions()
    model: ModelOptions
    pan_and_scan: PanAndScanOptions = PanAndScanOptions()
    video: VideoOptions = VideoOptions()
    generation: GenerationOptions = GenerationOptions()
    output: OutputOptions
    evaluation: EvaluationOptions = EvaluationOptions()
    fetch: FetchOptions = FetchOptions()
    decode: DecodeOptions = DecodeOptions()
    resources: ResourceOptions = ResourceOptions()
    max_failed_fraction: float = Field(0.5, ge=0, le=1)
    retry: Literal["all", "retryable"] = "all"
    stop_after_failures: int = Field(200, ge=0)

    @model_validator(mode="after")
    def _fits_its_engine(self) -> "Config":
        check_engine_keys(self, self.model)
        if self.generation.constrained and self.prompt.assistant:
            raise ValueError("prompt.assistant cannot go with generation.json_schema or generation.choices")
        return self

    @property
    def pools(self) -> ResourceOptions:
        """The resources to plan with. A server needs no GPU of ours, and one actor can keep it full."""
        if ENGINES[self.model.engine].loads_weights:
            return self.resources
        actors, queued = self.resources.engine_actors or 1, 2 * self.resources.concurrency
        return self.resources.model_copy(update={"gpus_per_engine": 0, "engine_actors": actors, "max_batch": queued})

    def named_columns(self) -> set[str]:
        """The input's columns that sections other than `input` name."""
        return self.prompt.columns() - {"row"} | self.kept_columns().keys()

    def kept_columns(self) -> dict[str, str]:
        """The columns that are read back from a row's stored `input`, each with the key that names it."""
        return self.evaluation.columns() | dict.fromkeys(self.generation.rank, "generation.rank")
