"""`panscan check`: a sample of the input through every stage but the model, with no Ray. `--time` adds the model."""

import asyncio
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import numpy as np
import typer

from pipeline.commands.arguments import Settings
from pipeline.commands.timing import generate, put_time
from pipeline.config import parts
from pipeline.config.loading import load_config
from pipeline.config.model import Config
from pipeline.evaluation.score import check_can_score
from pipeline.execution.job import Job
from pipeline.execution.local import plan_here
from pipeline.planning.survey import Survey, survey_input
from pipeline.planning.work import Work, read_records
from pipeline.sources.options import ReadOptions
from pipeline.store.id_index import merged
from pipeline.store.output import Output
from pipeline.terminal import put, visible
from stages.core.apply import apply, apply_concurrently
from stages.core.meter import Meter
from stages.core.record import Record
from stages.engines.checkpoint import find_checkpoint

_ROWS = 16


@dataclass(frozen=True)
class _Size:
    images: int
    crops: int
    tiles: int
    image_tokens: int
    tokens: int


def check(
    settings: Settings = None,
    rows: Annotated[int | None, typer.Option(min=1, help="The size of the sample.", show_default="16")] = None,
    prompts: Annotated[int, typer.Option(min=0, help="How many of its prompts to print.")] = 2,
    time: Annotated[bool, typer.Option("--time", help="Run the model too, and estimate the job's time.")] = False,
) -> None:
    """Try a sample through every stage but the model."""
    config = load_config(settings or [], defaults={"output": {"path": os.devnull}})
    raise typer.Exit(0 if check_job(config, rows, prompts, time) else 1)


def check_job(config: Config, rows: int | None, prompts: int, timed: bool = False) -> bool:
    """Prints the findings. Returns whether the sample's failures are within `max_failed_fraction`."""
    reading, output = parts.read_options(config), Output(config.output.path)
    check_can_score(output, config.evaluation)
    survey = survey_input(reading, config.fetch, output)
    job, meter = parts.make_job(config, find_checkpoint(config.model)), Meter()
    stages = job.stages_around(half := job.cpu_half(meter), meter)
    general = survey.notices + meter.take().notices
    plan = plan_here(job, config.pools, meter) if timed else None
    fills_a_gpu = plan.engine.calls if plan and plan.gpus_per_engine else 0
    records = list(_sample(survey, reading, rows or fills_a_gpu or _ROWS))
    asyncio.run(_fetch(job, records, meter))

    sizes: dict[str, _Size] = {}
    warned: defaultdict[str, list[str]] = defaultdict(list)
    for record in records:
        apply(stages, record, meter)
        for notice in meter.take().notices:
            warned[notice].append(record.id)
        if request := record.request:
            crops = sum(len(picture.crops) for picture in record.images)
            sizes[record.id] = _Size(
                len(record.images) + sum(len(clip.times) for clip in record.videos),
                crops,
                len(request.tiles),
                request.image_tokens,
                len(request.token_ids),
            )
            if len(sizes) <= prompts:
                put(f"The prompt of {record.id}, as the model gets it:")
                prompt = half.spell(request.token_ids) if half.spell else record.prompt
                put(textwrap.indent(visible(prompt), "  ") + "\n")
        record.images, record.request = [], record.request if timed else None

    times = generate(job, plan, records, meter) if plan and sizes else None
    general += meter.take().notices
    if not half.spell:
        called = "" if timed else " It was not called."
        general.append(f"The server makes the tiles and tokens, so they are not counted here.{called}")
    _put_sizes(dict(islice(sizes.items(), rows or _ROWS)))
    failures = [(record.id, record.failure) for record in records if record.failure]
    for row_id, failure in failures:
        put(f"Failed: {row_id} in {failure.stage} ({failure.kind}): {failure.message}")
    for notice in general:
        put(f"Warning: {notice}")
    for notice, ids in warned.items():
        put(f"Warning: {notice} ({len(ids)} sampled row(s), such as {ids[0]})")
    _put_estimate(survey.rows, len(records), [sizes[record.id] for record in records if not record.failure], config)
    if plan and times and len(failures) < len(records):
        put_time(job, plan, records, survey.rows, *times)
    return len(failures) <= config.max_failed_fraction * len(records)


def _sample(survey: Survey, reading: ReadOptions, rows: int) -> Iterator[Record]:
    """The rows with the lowest hashes: spread over the whole input, and the same each time."""
    chosen = merged(part.keys for part in survey.work)[:rows]
    for part in survey.work:
        if len(keys := np.intersect1d(part.keys, chosen)):
            yield from read_records(Work(part.shard, keys), reading)


async def _fetch(job: Job, records: list[Record], meter: Meter) -> None:
    fetch = job.fetch(meter)
    try:
        await apply_concurrently(fetch, records)
    finally:
        await fetch.close()


def _put_sizes(sizes: dict[str, _Size]) -> None:
    if sizes:
        put("images  crops  tiles  image tokens  prompt tokens  id")
        for row_id, size in sizes.items():
            put(f"{size.images:6}{size.crops:7}{size.tiles:7}{size.image_tokens:14,}{size.tokens:15,}  {row_id}")
        put()


def _put_estimate(rows: int, sampled: int, sizes: list[_Size], config: Config) -> None:
    scale = rows / sampled
    basis = "all checked" if rows == sampled else f"estimated from {sampled:,}"
    put(
        f"The whole input: {rows:,} row(s), {basis}: {(sampled - len(sizes)) * scale:,.0f} failed, "
        f"{sum(size.tiles for size in sizes) * scale:,.0f} tiles, "
        f"{sum(size.tokens for size in sizes) * scale:,.0f} prompt tokens, "
        f"and at most {len(sizes) * scale * config.generation.max_new_tokens:,.0f} new tokens."
    )
