"""Several steps as one job: a row is read and fetched once, and one engine does all of its steps.

A step that reads no reply of this pass is prepared on the CPU actors, as a plain job's rows are. One that does is
prepared beside the engine, since a row never goes back up the graph.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace

from pipeline.execution.chain import Chain, Loaded, StepJob, fetched_bytes
from pipeline.execution.job import Job
from pipeline.planning.resources import ResourcePlan
from pipeline.planning.work import Selection, Work, selected_rows
from pipeline.store.id_index import contains, key_of
from stages.core.meter import Meter
from stages.core.record import AsyncStage, Record, Stage


@dataclass(frozen=True)
class SharedPass(Job):
    steps: list[StepJob]
    lead: Job  # the one with the model
    _loaded: list[Loaded] = field(default_factory=list)  # at most one, in the process that runs stages

    @classmethod
    def of(cls, steps: list[StepJob], lead: Job) -> "SharedPass":
        return cls(*(getattr(lead, one.name) for one in fields(Job)), steps=steps, lead=lead)  # type: ignore[misc]

    def records(self, work: Work) -> Iterator[Record]:
        selections = {number: Selection(own) for number, own in enumerate(work.of_steps) if own}
        for row_id, row in selected_rows(work.shard, self.reading, list(selections.values())):
            chain, key = Chain(row_id, row=row), key_of(row_id)
            for number, selection in selections.items():
                if contains(selection.keys, key):
                    chain.numbers.append(number)
                    chain.outcomes |= selection.replies.get(row_id, {})
                    chain.retries |= {number} if selection.is_retry(row_id) else set()
            chain.start_what_can(self.steps)
            yield chain

    def fetch(self, meter: Meter) -> AsyncStage:
        return _Fetch(self.steps, self._here(meter))

    def cpu_stages(self, meter: Meter) -> list[Stage]:
        for step in self.steps:
            self._here(meter).stages(step)
        return [_Prepare(self.steps, self._here(meter))]

    def engine(self, plan: ResourcePlan, meter: Meter) -> AsyncStage:
        names = {step.name for step in self.steps}
        for step in self.steps:
            self._here(meter).load_engine(step, plan)
            if names.intersection(step.job.reading.mode.reads):
                self._here(meter).stages(step)
        return _Finish(self.steps, self._here(meter))

    def count_gpus(self, meter: Meter) -> int:
        return self.lead.count_gpus(meter)

    def _here(self, meter: Meter) -> Loaded:
        if not self._loaded:
            self._loaded.append(Loaded(meter))
        return self._loaded[0]


def joint_work(of_steps: list[dict[int, Work]]) -> list[Work]:
    """From each step's work, by shard."""
    joint = []
    for shard in sorted(set().union(*of_steps)):
        parts = [work[shard] for work in of_steps if shard in work]
        rows, retries = sum(part.rows for part in parts), sum(part.retries for part in parts)
        joint.append(
            replace(parts[0], rows=rows, retries=retries, of_steps=tuple(work.get(shard) for work in of_steps))
        )
    return joint


@dataclass
class _OnChains:
    steps: list[StepJob]
    loaded: Loaded


class _Fetch(_OnChains):
    name = "fetch"

    async def __call__(self, record: Record) -> None:
        assert isinstance(record, Chain)
        await self.loaded.fetch(self.steps[0], list(record.steps.values()))
        for own in record.steps.values():
            record.fetched |= fetched_bytes(own)
        record.images = []
        record.settle()

    async def close(self) -> None:
        await self.loaded.close()


class _Prepare(_OnChains):
    name = "steps"

    def __call__(self, record: Record) -> None:
        assert isinstance(record, Chain)
        for number, own in record.steps.items():
            self.loaded.prepare(self.steps[number], own)
        record.settle()


class _Finish(_OnChains):
    name = "generate"

    async def __call__(self, record: Record) -> None:
        assert isinstance(record, Chain)
        await self.loaded.finish(record, self.steps)

    async def close(self) -> None:
        await self.loaded.close()
