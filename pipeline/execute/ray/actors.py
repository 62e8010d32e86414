"""The actors in which Ray Data runs the stages."""

import asyncio
import gc
import os
import threading
import time
import traceback
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.execute.block import Block
from pipeline.execute.progress.circuit_breaker import CircuitBreaker, outcomes_of
from pipeline.execute.ray import internals
from pipeline.execute.ray.heartbeats import start_beating
from pipeline.execute.row import ActiveRow
from pipeline.execute.runner import Runner
from pipeline.execute.step import Pass
from stages.core.errors import UsageError, first_line
from stages.core.meter import Meter
from stages.engines.base import EngineDiedError
from stages.io.address import redact
from stages.io.event_loop import BackgroundLoop

_SECONDS_WHILE_FAILING = 5  # for each block


@dataclass(frozen=True)
class ActorConfig:
    run_id: str
    calls: int
    eager: bool  # if not, it loads only when the first row that has not failed reaches it
    breaker_rows: int
    status_board: Any  # the actor that gathers each `Status` for the driver's progress line
    is_served: bool  # so that its engine only waits


class _Actor:
    stage: str

    def __init__(self, steps: Pass, config: ActorConfig) -> None:
        import ray

        from pipeline.execute.ray.crash_isolation import CrashIsolation

        restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._crash_isolation = CrashIsolation(config.run_id, self.stage, config.calls) if restarted else None
        self._steps, self._config, self._meter = steps, config, Meter()
        self._runner = Runner(self._meter)
        self._lock = threading.Lock()
        self._is_loaded = False
        self._refusal: UsageError | None = None
        has_timeouts = self.stage == "fetch" or (self.stage == "generate" and config.is_served)
        start_beating(self.stage, self._meter, config.status_board, has_timeouts)
        if config.eager:
            self._load_once()

    def __call__(self, table: pa.Table) -> pa.Table:
        block = Block.from_arrow(table)
        if self._config.eager or not all(row.has_ended for row in block.rows):
            # Raised here, the error reaches the driver as it is. From a constructor, it would be a dead actor.
            if refusal := self._load_once():
                raise refusal
            self._hold(len(block.rows))
            if self._crash_isolation:
                self._crash_isolation.process(block.rows, self._process)
            else:
                self._process(block.rows)
            self._hold(-len(block.rows))
        block.metrics.add(self._meter.take())
        return block.to_arrow()

    def _hold(self, rows: int) -> None:
        with self._lock:
            self._meter.status.rows += rows
            self._meter.status.progress += rows < 0

    def _load_once(self) -> UsageError | None:
        with self._lock:
            if not self._is_loaded:
                gc.disable()  # importing torch makes millions of lasting objects, which need no scanning, now or later
                try:
                    self._load()
                except UsageError as error:
                    self._refusal = error
                finally:
                    gc.freeze()
                    gc.enable()
                self._is_loaded = True
            return self._refusal

    def _load(self) -> None:
        raise NotImplementedError

    def _process(self, rows: list[ActiveRow]) -> None:
        raise NotImplementedError


# Ray shows these names in its dashboard and as process titles.
class FetchActor(_Actor):
    """It works on the rows of many blocks at once, on an event loop that Ray cannot block, as an engine does."""

    stage = "fetch"

    def __init__(self, steps: Pass, config: ActorConfig) -> None:
        super().__init__(steps, config)
        self._loop, self._breaker = BackgroundLoop(), CircuitBreaker(config.breaker_rows)

    def _load(self) -> None:
        self._runner.load_fetchers(self._steps)

    def _process(self, rows: list[ActiveRow]) -> None:
        if self._breaker.cause:  # the driver will stop the job, but hears nothing until the model has loaded
            time.sleep(_SECONDS_WHILE_FAILING)
        self._loop.run(all_of([self._runner.fetch(self._steps, row) for row in rows]))
        self._breaker.note(outcomes_of([record for row in rows for record in row.records.values()]))


class CpuActor(_Actor):
    """Takes each row through all the stages before the next, so few full-size images are held at a time."""

    stage = "preprocess"

    def _load(self) -> None:
        self._runner.load_stages(self._steps)

    def _process(self, rows: list[ActiveRow]) -> None:
        for row in rows:
            self._runner.prepare(self._steps, row)


class EngineActor(_Actor):
    stage = "generate"

    def __init__(self, steps: Pass, config: ActorConfig) -> None:
        super().__init__(steps, config)
        self._loop = BackgroundLoop()
        self._death = f"panscan/{config.run_id}/{self.stage}/death".encode()  # its cause, for the next actor to tell
        if self._crash_isolation and (cause := internals.kv_get(self._death)):
            self._meter.notice(f"An engine died, and a new one took over its rows: {cause.decode()}")

    def _load(self) -> None:
        self._runner.load_engines(self._steps)

    def _process(self, rows: list[ActiveRow]) -> None:
        try:
            self._loop.run(all_of([self._runner.finish(self._steps, row) for row in rows]))
        except EngineDiedError as error:
            traceback.print_exc()
            internals.kv_put(self._death, redact(first_line(error)).encode())
            os._exit(1)  # Ray starts the actor again, and gives it the same blocks


async def all_of(calls: list[Awaitable[None]]) -> None:
    await asyncio.gather(*calls)
