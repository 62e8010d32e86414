"""Runs stages in Ray Data's actors. Here alone a `RowError` becomes a failed row; any other error stops the job."""

import asyncio
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import pyarrow as pa

from pipeline.execution.block import Block
from pipeline.monitoring.circuit_breaker import CircuitBreaker, outcomes_of
from stages.core.errors import RowError, UsageError
from stages.core.meter import Meter
from stages.core.record import AsyncStage, Record, Stage
from stages.engines.base import EngineDiedError

T = TypeVar("T")
_SECONDS_WHILE_FAILING = 5  # for each block


@dataclass(frozen=True)
class ActorConfig:
    """An actor's place in a run."""

    run_id: str
    stage: str
    calls: int
    eager: bool  # or it loads its part of the model only once a sound row reaches it
    breaker_rows: int


@contextmanager
def _failing(record: Record, stage: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        record.fail(stage, error)


def apply(stages: list[Stage], record: Record, meter: Meter) -> None:
    for stage in stages:
        if not record.failure:
            with _failing(record, stage.name), meter.time(stage.name):
                stage(record)


async def apply_at_once(stage: AsyncStage, records: list[Record]) -> None:
    async def one(record: Record) -> None:
        with _failing(record, stage.name):
            await stage(record)

    await asyncio.gather(*(one(record) for record in records if not record.failure))


class _Actor(Generic[T]):
    def __init__(self, build: Callable[[Meter], T], post: ActorConfig) -> None:
        import ray

        from pipeline.execution.ray.crash_isolation import CrashIsolation

        restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._suspects = CrashIsolation(post.run_id, post.stage, post.calls) if restarted else None
        self._build = build
        self._fetches = post.stage == "fetch"
        self._meter = Meter()
        self._lock = threading.Lock()
        self._built: T | UsageError | None = None
        self._breaker = CircuitBreaker(post.breaker_rows)
        self._eager = post.eager
        if post.eager:
            self._load()

    def __call__(self, table: pa.Table) -> pa.Table:
        if self._breaker.cause:  # the driver will stop the job, but hears nothing until the model has loaded
            time.sleep(_SECONDS_WHILE_FAILING)
        block = Block.from_arrow(table)
        if self._eager or not all(record.failure for record in block.records):
            # Raised here, the error reaches the driver as it is. From a constructor, it would be a dead actor.
            if isinstance(built := self._load(), UsageError):
                raise built
            if self._suspects:
                self._suspects.process(block.records, partial(self._process, built))
            else:
                self._process(built, block.records)
        self._breaker.note(outcomes_of(block.records) if self._fetches else [])
        block.readings.add(self._meter.take())
        return block.to_arrow()

    def _load(self) -> T | UsageError:
        with self._lock:
            if self._built is None:
                gc.disable()  # importing torch makes millions of lasting objects, which need no scanning, now or later
                try:
                    self._built = self._build(self._meter)
                except UsageError as error:
                    self._built = error
                finally:
                    gc.freeze()
                    gc.enable()
            return self._built

    def _process(self, built: T, records: list[Record]) -> None:
        raise NotImplementedError


class RowByRow(_Actor[list[Stage]]):
    """Takes each row through all the stages before the next, so few full-size images are held at a time."""

    def _process(self, built: list[Stage], records: list[Record]) -> None:
        for record in records:
            apply(built, record, self._meter)


class ManyAtOnce(_Actor[AsyncStage]):
    """Gives one stage the rows of many blocks at once, on an event loop that Ray cannot block."""

    def __init__(self, build: Callable[[Meter], AsyncStage], post: ActorConfig) -> None:
        super().__init__(build, post)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="stage", daemon=True).start()

    def _process(self, built: AsyncStage, records: list[Record]) -> None:
        try:
            asyncio.run_coroutine_threadsafe(apply_at_once(built, records), self._loop).result()
        except EngineDiedError:
            os._exit(1)  # Ray starts the actor again, and gives it the same blocks
