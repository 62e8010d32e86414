"""The actors in which Ray Data runs the stages."""

import gc
import os
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import pyarrow as pa

from pipeline.execution.block import Block
from pipeline.execution.ray import internals
from pipeline.execution.ray.heartbeats import start_beating
from pipeline.monitoring.circuit_breaker import CircuitBreaker, outcomes_of
from stages.core.apply import apply, apply_concurrently
from stages.core.errors import UsageError, first_line
from stages.core.meter import Meter
from stages.core.record import AsyncStage, Record, Stage
from stages.engines.base import EngineDiedError
from stages.io.address import redact
from stages.io.event_loop import BackgroundLoop

T = TypeVar("T")
_SECONDS_WHILE_FAILING = 5  # for each block


@dataclass(frozen=True)
class ActorConfig:
    run_id: str
    stage: str
    calls: int
    eager: bool  # if not, it loads only when the first row that has not failed reaches it
    breaker_rows: int
    status_board: Any  # the actor that gathers each `Status` for the driver's progress line
    has_timeouts: bool = False  # it only waits for servers


class _Actor(Generic[T]):
    def __init__(self, build: Callable[[Meter], T], config: ActorConfig) -> None:
        import ray

        from pipeline.execution.ray.crash_isolation import CrashIsolation

        restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._crash_isolation = CrashIsolation(config.run_id, config.stage, config.calls) if restarted else None
        self._build = build
        self._fetches = config.stage == "fetch"
        self._meter = Meter()
        self._lock = threading.Lock()
        self._built: T | UsageError | None = None
        self._breaker = CircuitBreaker(config.breaker_rows)
        self._eager = config.eager
        start_beating(config.stage, self._meter, config.status_board, config.has_timeouts)
        if config.eager:
            self._load()

    def __call__(self, table: pa.Table) -> pa.Table:
        if self._breaker.cause:  # the driver will stop the job, but hears nothing until the model has loaded
            time.sleep(_SECONDS_WHILE_FAILING)
        block = Block.from_arrow(table)
        if self._eager or not all(record.failure for record in block.records):
            # Raised here, the error reaches the driver as it is. From a constructor, it would be a dead actor.
            if isinstance(built := self._load(), UsageError):
                raise built
            self._hold(len(block.records))
            if self._crash_isolation:
                self._crash_isolation.process(block.records, partial(self._process, built))
            else:
                self._process(built, block.records)
            self._hold(-len(block.records))
        self._breaker.note(outcomes_of(block.records) if self._fetches else [])
        block.readings.add(self._meter.take())
        return block.to_arrow()

    def _hold(self, rows: int) -> None:
        with self._lock:
            self._meter.status.rows += rows
            self._meter.status.progress += rows < 0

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

    def __init__(self, build: Callable[[Meter], AsyncStage], config: ActorConfig) -> None:
        super().__init__(build, config)
        self._loop = BackgroundLoop()
        self._death = f"panscan/{config.run_id}/{config.stage}/death".encode()  # its cause, for the next actor to tell
        if self._crash_isolation and (cause := internals.kv_get(self._death)):
            self._meter.notice(f"An engine died, and a new one took over its rows: {cause.decode()}")

    def _process(self, built: AsyncStage, records: list[Record]) -> None:
        try:
            self._loop.run(apply_concurrently(built, records))
        except EngineDiedError as error:
            traceback.print_exc()
            internals.kv_put(self._death, redact(first_line(error)).encode())
            os._exit(1)  # Ray starts the actor again, and gives it the same blocks
