"""`panscan check`: a sample of the input through every stage but the model, with no Ray and no weights."""

import asyncio
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.config.model import Config
from pipeline.execution.job import Job
from pipeline.execution.ray.actors import apply, apply_at_once
from pipeline.planning.survey import Survey, survey_input
from pipeline.planning.work import Work, read_records
from pipeline.store.id_index import merged
from pipeline.terminal import put, visible
from stages.core.meter import Meter
from stages.core.record import Record
from stages.engines.checkpoint import find_checkpoint


@dataclass(frozen=True)
class _Size:
    images: int
    crops: int
    tiles: int
    image_tokens: int
    tokens: int


def check(config: Config, rows: int, prompts: int) -> bool:
    """Prints the findings. Returns whether the sample's failures are within `max_failed_fraction`."""
    survey = survey_input(config)
    job, meter = Job(config, find_checkpoint(config.model)), Meter()
    stages = job.cpu_stages(meter)
    general = survey.notices + meter.take().notices
    records = list(_sample(survey, config, rows))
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
                len(record.images), crops, len(request.tiles), request.image_tokens, len(request.token_ids)
            )
            if len(sizes) <= prompts:
                put(f"The prompt of {record.id}, as the model gets it:")
                put(textwrap.indent(visible(job.spell(stages, record)), "  ") + "\n")
        record.images, record.request = [], None

    if config.model.engine == "openai":
        general.append("The server makes the tiles and tokens, so they are not counted here. It was not called.")
    _put_sizes(sizes)
    failures = [(record.id, record.failure) for record in records if record.failure]
    for row_id, failure in failures:
        put(f"Failed: {row_id} in {failure.stage} ({failure.kind}): {failure.message}")
    for notice in general:
        put(f"Warning: {notice}")
    for notice, ids in warned.items():
        put(f"Warning: {notice} ({len(ids)} sampled row(s), such as {ids[0]})")
    _put_estimate(survey.rows, len(records), list(sizes.values()), config)
    return len(failures) <= config.max_failed_fraction * len(records)


def _sample(survey: Survey, config: Config, rows: int) -> Iterator[Record]:
    """The rows with the lowest hashes: spread over the whole input, and the same each time."""
    chosen = merged(part.keys for part in survey.work)[:rows]
    for part in survey.work:
        if len(keys := np.intersect1d(part.keys, chosen)):
            yield from read_records(Work(part.shard, keys), config)


async def _fetch(job: Job, records: list[Record], meter: Meter) -> None:
    fetch = job.fetch(meter)
    try:
        await apply_at_once(fetch, records)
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
