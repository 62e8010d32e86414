"""One process's stages and engines, each built once for all the steps that can share it.

A row goes through `fetch`, `prepare` and `finish`. A step that reads a reply of its own pass is fetched and prepared
within `finish`, beside the engine, since a row never goes back up the graph.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from pipeline.execute.row import ActiveRow
from pipeline.execute.step import Pass, Step
from stages.chat.expressions import fields_in
from stages.core.apply import apply, apply_async
from stages.core.meter import Meter
from stages.core.record import AsyncStage, Record, Stage

T = TypeVar("T")


class Runner:
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.thread = ThreadPoolExecutor(1, "cpu-stages")  # only one, since PDFium is not thread-safe
        self._stages: dict[str, list[Stage]] = {}
        self._engines: dict[str, AsyncStage] = {}
        self._fetchers: dict[str, AsyncStage] = {}
        self._turn = threading.RLock()  # a processor is patched while it runs

    def load_fetchers(self, steps: Pass) -> None:
        for step in steps.steps.values():
            self._fetcher_of(step)

    def load_stages(self, steps: Pass) -> None:
        for step in steps.steps.values():
            self._stages_of(step)

    def load_engines(self, steps: Pass) -> None:
        for step in steps.steps.values():
            if steps.steps.keys() & step.reading.mode.reads:
                self._stages_of(step)
            self._engine_of(step)

    async def fetch(self, steps: Pass, row: ActiveRow) -> None:
        for name, record in row.records.items():
            await self._fetch(steps.steps[name], row, record)

    def prepare(self, steps: Pass, row: ActiveRow) -> None:
        for name, record in row.records.items():
            self._prepare(steps.steps[name], record)

    async def finish(self, steps: Pass, row: ActiveRow) -> None:
        """Each step goes as soon as those that it reads have ended, while the engine's caches hold its images."""
        tasks: dict[str, asyncio.Task[None]] = {}

        async def run(step: Step) -> None:
            if not (record := row.records.get(step.name)):
                await asyncio.gather(*(tasks[name] for name in step.reading.mode.reads if name in tasks))
                await self._fetch(step, row, record := await self.in_thread(row.start, step.name, step.make))
                await self.in_thread(self._prepare, step, record)
            if not record.failure:
                await apply_async(
                    self._engines.get(step.engine_key) or await self.in_thread(self._engine_of, step), record
                )
            if (reply := record.reply) and step.worker.engine_settings.generation.json_schema is not None:
                record.reply = replace(reply, type="text" if fields_in(reply.text) is reply.text else "json")

        if len(row.todo) == 1:
            return await run(steps.steps[row.todo[0]])
        tasks |= {name: asyncio.create_task(run(steps.steps[name])) for name in row.todo}
        await asyncio.gather(*tasks.values())
        return None

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.thread.submit(function, *arguments))

    async def forget_files(self) -> None:
        """So that one that has changed is fetched again."""
        fetchers, self._fetchers = list(self._fetchers.values()), {}
        await close_stages(fetchers)

    async def close(self) -> None:
        engines, self._engines = list(self._engines.values()), {}
        await self.forget_files()
        await close_stages(engines)

    async def _fetch(self, step: Step, row: ActiveRow, record: Record) -> None:
        await apply_async(self._fetcher_of(step), record)
        row.keep_fetched(record)

    def _prepare(self, step: Step, record: Record) -> None:
        if not record.failure:
            with self._turn:
                apply(self._stages_of(step), record, self.meter)

    def _fetcher_of(self, step: Step) -> AsyncStage:
        if step.fetch_key not in self._fetchers:
            self._fetchers[step.fetch_key] = step.worker.fetch(self.meter)
        return self._fetchers[step.fetch_key]

    def _stages_of(self, step: Step) -> list[Stage]:
        with self._turn:
            if step.stages_key not in self._stages:
                self._stages[step.stages_key] = step.shared.cpu_stages(self.meter)
            return self._stages[step.stages_key]

    def _engine_of(self, step: Step) -> AsyncStage:
        if step.engine_key not in self._engines:
            assert step.resources
            self._engines[step.engine_key] = step.worker.engine(step.resources, self.meter)
        return self._engines[step.engine_key]


async def close_stages(stages: list[Any]) -> None:
    for stage in stages:
        if hasattr(stage, "close") and inspect.isawaitable(closing := stage.close()):
            await closing
