"""One row on its way through several steps, and what runs the steps that wait for an earlier one's reply."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pipeline.execution.job import Job
from pipeline.planning.records import RecordMaker
from pipeline.planning.replies import Outcome, outcome_of, with_replies
from pipeline.planning.resources import ResourcePlan
from pipeline.sources.row import Row
from stages.chat.prompt import PromptOptions
from stages.core.apply import apply, apply_concurrently
from stages.core.generation import GenerationOptions
from stages.core.meter import Meter
from stages.core.record import AsyncStage, Record, Stage


@dataclass(frozen=True)
class StepJob:
    name: str
    job: Job

    @cached_property
    def make(self) -> RecordMaker:
        return RecordMaker(self.job.reading)

    @cached_property
    def engine_key(self) -> str:
        """Equal for steps that can share an engine."""
        settings = self.job.engine_settings
        return repr((settings.checkpoint, settings.model, settings.resources))

    @cached_property
    def for_stages(self) -> Job:
        """All that the CPU stages are built from, and so their key. A record brings its prompt and its generation."""
        settings = self.job.engine_settings
        prompt = PromptOptions(allow_control_tokens=settings.prompt.allow_control_tokens)
        settings = replace(settings, prompt=prompt, generation=GenerationOptions(rank=settings.generation.rank))
        return replace(self.job, reading=None, fetch_options=None, engine_settings=settings)  # type: ignore[arg-type]

    @cached_property
    def stages_key(self) -> str:
        return repr(self.for_stages)

    def __reduce__(self) -> tuple[Any, ...]:
        return StepJob, (self.name, self.job)  # compiled templates do not pickle


@dataclass
class Chain(Record):
    """It travels as one record. It counts as failed only when none of its steps has anything left to do."""

    row: Row | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # that earlier runs stored, by step
    numbers: list[int] = field(default_factory=list)  # of the steps that must do it
    steps: dict[int, Record] = field(default_factory=dict)
    retries: set[int] = field(default_factory=set)
    fetched: dict[str, bytes] = field(default_factory=dict)  # by address, for the steps that wait

    @property
    def waiting(self) -> list[int]:
        """The steps that have no record yet."""
        return [number for number in self.numbers if number not in self.steps]

    def waits_for(self, number: int, steps: list[StepJob]) -> list[int]:
        reads = steps[number].job.reading.mode.reads
        return [other for other in self.numbers if steps[other].name in reads]

    def start(self, number: int, steps: list[StepJob]) -> Record:
        """Makes a step's record, once the steps that it reads have ended."""
        assert self.row
        step = steps[number]
        own = {steps[other].name: outcome_of(self.steps[other]) for other in self.waits_for(number, steps)}
        record = step.make(self.id, with_replies(self.row, step.job.reading, self.outcomes | own))
        record.failed_before = number in self.retries
        for picture in (one for one in record.media if one.data is None):
            picture.data = self.fetched.get(picture.address or "")
        self.steps[number] = record
        return record

    def start_what_can(self, steps: list[StepJob]) -> None:
        for number in self.waiting:
            if all(other in self.steps and self.steps[other].failure for other in self.waits_for(number, steps)):
                self.start(number, steps)
        self.images = next((record.media for record in self.steps.values() if record.media), [])  # for grouping
        self.settle()

    def settle(self) -> None:
        if not self.waiting:
            self.row, self.fetched = None, {}
            if all(record.failure for record in self.steps.values()):
                self.failure = next(iter(self.steps.values())).failure


def by_step(records: list[Record]) -> dict[int, list[Record]]:
    """What crashed a chain's actor fails each of its steps that had not ended."""
    found: dict[int, list[Record]] = {}
    for chain in records:
        if not isinstance(chain, Chain):
            found.setdefault(0, []).append(chain)
            continue
        for number, record in (chain.steps | {number: Record(chain.id) for number in chain.waiting}).items():
            ended = record.reply or record.failure
            found.setdefault(number, []).append(record if ended else replace(record, failure=chain.failure))
    return found


class Loaded:
    """One process's stages and engines, each built once for all the steps that can share it."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self._stages: dict[str, list[Stage]] = {}
        self._engines: dict[str, AsyncStage] = {}
        self._fetchers: dict[str, AsyncStage] = {}
        self._turn = threading.RLock()  # a processor is patched while it runs
        self._thread = ThreadPoolExecutor(1, "cpu-stages")

    def stages(self, step: StepJob) -> list[Stage]:
        with self._turn:
            if step.stages_key not in self._stages:
                self._stages[step.stages_key] = step.for_stages.cpu_stages(self.meter)
            return self._stages[step.stages_key]

    def prepare(self, step: StepJob, record: Record) -> None:
        with self._turn:
            apply(self.stages(step), record, self.meter)

    def load_engine(self, step: StepJob, plan: ResourcePlan) -> None:
        if step.engine_key not in self._engines:
            self._engines[step.engine_key] = step.job.engine(plan, self.meter)

    async def fetch(self, step: StepJob, records: list[Record]) -> None:
        if (key := repr(step.job.fetch_options)) not in self._fetchers:
            self._fetchers[key] = step.job.fetch(self.meter)
        await apply_concurrently(self._fetchers[key], records)

    async def finish(self, chain: Chain, steps: list[StepJob]) -> None:
        """Each step goes as soon as those that it reads have ended, while the engine's caches hold its images."""
        tasks: dict[int, asyncio.Task[None]] = {}

        async def run(number: int) -> None:
            if not (record := chain.steps.get(number)):
                await asyncio.gather(*(tasks[other] for other in chain.waits_for(number, steps)))
                record = await self.in_thread(chain.start, number, steps)
                await self.fetch(steps[number], [record])
                chain.fetched |= fetched_bytes(record)
                if not record.failure:
                    await self.in_thread(self.prepare, steps[number], record)
            await apply_concurrently(self._engines[steps[number].engine_key], [record])

        tasks |= {number: asyncio.create_task(run(number)) for number in chain.numbers}
        await asyncio.gather(*tasks.values())
        chain.settle()

    async def in_thread(self, function: Any, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    async def forget_files(self) -> None:
        """So that one that has changed is fetched again."""
        fetchers, self._fetchers = list(self._fetchers.values()), {}
        await close_stages(fetchers)

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        engines, self._engines = list(self._engines.values()), {}
        await self.forget_files()
        await close_stages(engines)


def fetched_bytes(record: Record) -> dict[str, bytes]:
    return {picture.address: picture.data for picture in record.media if picture.address and picture.data}


async def close_stages(stages: list[Any]) -> None:
    for stage in stages:
        if hasattr(stage, "close") and inspect.isawaitable(closing := stage.close()):
            await closing
