"""Builds a job's stages. Each method is called in the actor that runs its stages, so only those import torch."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from pipeline.config.model import Config
from pipeline.execution.block import Block
from pipeline.planning.resources import ResourcePlan
from pipeline.planning.work import Work, read_blocks
from stages.core.cache import GIB
from stages.core.errors import RowError, UsageError
from stages.core.meter import Meter
from stages.core.record import AsyncStage, Record, Stage
from stages.engines.checkpoint import Checkpoint
from stages.engines.openai.client import Client
from stages.engines.openai.messages import Messages
from stages.media.decode import Decode
from stages.media.fetch import Fetch
from stages.media.pan_and_scan import PanAndScan

_MOST_EMBEDDED = GIB


@dataclass(frozen=True)
class Job:
    config: Config
    checkpoint: Checkpoint

    def read(self, work: Work, block_rows: int) -> Iterator[Block]:
        return read_blocks(work, self.config, block_rows)

    def fetch(self, meter: Meter) -> Fetch:
        return Fetch(self.config.fetch, meter)

    def cpu_stages(self, meter: Meter) -> list[Stage]:
        config = self.config
        decode, crop = Decode(config.decode), PanAndScan(config.pan_and_scan)
        shed = DropPixels(keep_bytes=config.output.images == "embed")
        if config.model.engine == "openai":
            return [decode, crop, Messages(config.generation), shed]

        from stages.engines.transformers.build import cpu_half

        render, preprocess = cpu_half(self.checkpoint, config.model, config.prompt, config.generation, meter)
        preprocess.note_cost_of(config.pan_and_scan)
        stages: list[Stage] = [decode, *render, crop, preprocess]
        if config.model.engine == "vllm":
            arguments = self._vllm_arguments(gpu=False)
            from stages.engines.vllm.prepare import Prepare

            stages.append(Prepare(arguments, preprocess))
        return [*stages, shed]

    def spell(self, cpu_stages: list[Stage], record: Record) -> str:
        """A prompt's text, with each run of image tokens folded."""
        if not record.request or not record.request.token_ids:
            return record.prompt

        from stages.engines.transformers.processing.preprocess import Preprocess

        return next(stage for stage in cpu_stages if isinstance(stage, Preprocess)).spell(record.request.token_ids)

    def engine(self, plan: ResourcePlan, meter: Meter) -> AsyncStage:
        model, gpu = self.config.model, plan.gpus_per_engine > 0
        if model.engine == "openai":
            from stages.engines.openai.engine import ServedEngine

            client = Client(model, self.config.resources, plan.engine.most, meter)
            return ServedEngine(model, self.config.generation, client, meter)
        if model.engine == "vllm":
            arguments = self._vllm_arguments(gpu)
            from stages.engines.vllm.engine import VllmEngine

            return VllmEngine(arguments, meter)

        from stages.engines.transformers.engine import Engine

        options = self.config.resources.model_copy(update={"engine_threads": plan.engine_threads})
        return Engine.load(self.checkpoint, model, options, gpu, meter)

    def _vllm_arguments(self, gpu: bool) -> Any:
        if not find_spec("vllm"):
            raise UsageError("model.engine: vllm needs panscan's `vllm` extra, on every node")

        from stages.engines.vllm.arguments import engine_arguments

        return engine_arguments(self.checkpoint, self.config.model, self.config.resources, gpu)


@dataclass
class DropPixels:
    """Drops what neither the engine nor the writer needs, before the row crosses the object store."""

    keep_bytes: bool
    name: str = "preprocess"

    def __call__(self, record: Record) -> None:
        for picture in record.images:
            if picture.address and not self.keep_bytes:
                picture.data = None
            elif picture.from_document and picture.pixels:  # the page, where the document would stand in every row
                picture.pixels.save(page := io.BytesIO(), "PNG", compress_level=3)
                picture.data = page.getvalue()
            picture.pixels = None
        if sum(len(picture.data or b"") for picture in record.images) > _MOST_EMBEDDED:
            raise RowError("too_large", "the row's images come to over 1 GiB, more than one parquet row should embed")
