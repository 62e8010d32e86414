"""Applies stages to records. Only here does a `RowError` become a failed row; any other error stops the job."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.record import AsyncStage, Record, Stage


@contextmanager
def _failing(record: Record, stage: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        record.fail(stage, error)


def apply(stages: list[Stage], record: Record, meter: Meter) -> None:
    meter.status.row = record.id
    for stage in stages:
        if not record.failure:
            with _failing(record, stage.name), meter.time(stage.name):
                stage(record)
    meter.status.row = ""


async def apply_async(stage: AsyncStage, record: Record) -> None:
    if not record.failure:
        with _failing(record, stage.name):
            await stage(record)


async def apply_concurrently(stage: AsyncStage, records: list[Record]) -> None:
    await asyncio.gather(*(apply_async(stage, record) for record in records))
