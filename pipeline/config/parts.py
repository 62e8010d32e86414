"""Gives each part of a run its own options, so that none of them sees the whole config."""

from functools import partial

from pipeline.config.model import Config
from pipeline.config.stored import changed_keys
from pipeline.execution.context import ExecutionOptions
from pipeline.execution.job import Job
from pipeline.planning.plan import PlanOptions
from pipeline.sources.options import ReadOptions
from stages.engines.build import EngineSettings
from stages.engines.checkpoint import Checkpoint


def read_options(config: Config) -> ReadOptions:
    return ReadOptions(config.input, config.prompt, config.generation, config.fetch.max_bytes, config.kept_columns())


def plan_options(config: Config) -> PlanOptions:
    retry_all = config.retry == "all"
    return PlanOptions(read_options(config), config.fetch, config.model, partial(changed_keys, config), retry_all)


def make_job(config: Config, checkpoint: Checkpoint, job_type: type[Job] = Job) -> Job:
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
    return job_type(read_options(config), config.fetch, config.decode, engine, config.output.images == "embed")


def execution_options(config: Config) -> ExecutionOptions:
    return ExecutionOptions(config.pools, config.resources.pool_keys, config.output, config.stop_after_failures)
