"""Gives each part of a run its own options, so that none of them sees the whole config."""

from functools import partial

from pipeline.config.model import Config
from pipeline.config.recipe import Step, read_options
from pipeline.config.stored import changed_keys, resolved, shaping
from pipeline.execution.context import ExecutionOptions
from pipeline.execution.job import Job
from pipeline.planning.plan import PlanOptions
from pipeline.planning.resume import Asked
from pipeline.sources.options import ReadOptions
from stages.engines.build import EngineSettings
from stages.engines.checkpoint import Checkpoint


def plan_options(step: Step, overwrite: bool = False, redo: str | None = None) -> PlanOptions:
    config, settings = step.config, resolved(step.config)
    asked = Asked(config.model, settings, shaping(settings), partial(changed_keys, config), step.name, overwrite, redo)
    return PlanOptions(step.reading, config.fetch, asked, config.retry == "all")


def make_job(
    config: Config, checkpoint: Checkpoint, job_type: type[Job] = Job, reading: ReadOptions | None = None
) -> Job:
    engine = EngineSettings(
        checkpoint,
        config.model,
        config.prompt,
        config.pan_and_scan,
        config.generation,
        config.resources,
        config.video,
        config.decode.max_pixels,
    )
    return job_type(
        reading or read_options(config), config.fetch, config.decode, engine, config.output.images == "embed"
    )


def execution_options(config: Config) -> ExecutionOptions:
    return ExecutionOptions(config.pools, config.resources.pool_keys, config.output, config.stop_after_failures)
