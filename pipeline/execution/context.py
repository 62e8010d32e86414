"""What both executors are given, and the bookkeeping that they share."""

import time
from dataclasses import dataclass

from pipeline.execution.chain import by_step
from pipeline.execution.commits import Target
from pipeline.execution.job import Job
from pipeline.execution.run_state import RunState
from pipeline.execution.shared_pass import joint_work
from pipeline.monitoring.circuit_breaker import CircuitBreaker
from pipeline.monitoring.live import Live
from pipeline.monitoring.progress import Progress
from pipeline.monitoring.tally import Tally, tally_of
from pipeline.planning.resources import ResourceOptions, ResourcePlan
from pipeline.planning.resume import has_rows
from pipeline.store.output import OutputOptions
from stages.core.meter import Meter, Readings
from stages.core.record import Record
from stages.io.address import redact_address

_FEW_ROWS = 1000


@dataclass(frozen=True)
class ExecutionOptions:
    resources: ResourceOptions
    pool_keys: list[str]  # the pool sizes that the user set
    output: OutputOptions
    stop_after_failures: int


# What the driver learns of some finished rows: a tally for each step, and what the stages noted.
Counted = tuple[dict[int, Tally], Readings]


def counted(records: list[Record], readings: Readings) -> Counted:
    return {number: tally_of(own, Readings()) for number, own in by_step(records).items()}, readings


class Execution:
    def __init__(self, job: Job, runs: list[RunState], options: ExecutionOptions) -> None:
        """There is a run for each step of the pass. `run` is the first, which also gets what the stages note."""
        self.job = job
        self.runs, self.run = runs, runs[0]
        self.options = options
        self.targets = [Target(run.output, options.output, run.plan.format) for run in runs]
        self.tally = self.run.pass_tally = self.run.tally if len(runs) == 1 else Tally()
        self.is_served = job.engine_settings.model.base_url is not None
        self._live, self._live_due = [Live(run.plan, run.tally) for run in runs], 0.0
        self.progress = progress = Progress(self.todo, self.tally)
        self.work = self.run.plan.survey.work
        if len(runs) > 1:
            self.work = joint_work([run.plan.survey.by_shard for run in runs])
        # If every row has failed before, or may be skipped, the model is loaded only once one needs it.
        self.eager = any(part.rows > part.retries for part in self.work) and not (
            self.todo <= _FEW_ROWS and all(run.plan.reading.filter for run in runs)
        )
        self.meter = Meter()  # for what happens in this process
        progress.statuses = [self.meter.status]
        self._breaker = CircuitBreaker(options.stop_after_failures)

    @property
    def todo(self) -> int:
        return sum(run.plan.survey.todo for run in self.runs)

    def start(self, plan: ResourcePlan) -> None:
        """Says what is about to run, and takes the folder at once if it has no rows to lose."""
        run, pool = self.run, plan.engine
        size = f"{pool.actors} to {pool.most}" if pool.most > pool.actors else pool.actors
        gpus = "the GPU" if plan.local else f"{size} GPU actor(s)"
        place = gpus if plan.gpus_per_engine else redact_address(self.job.engine_settings.model.base_url or "the CPU")
        before, name = sum(one.plan.done_before for one in self.runs), self.job.engine_settings.checkpoint.name
        todo = f"{self.todo:,}" if run.plan.survey.is_complete else f"Over {self.todo:,}"
        earlier = f" ({before:,} done before)" if before else ""
        self.progress.say(f"{todo} row(s) to do{earlier}, with {name} on {place}. Log: {run.log}")
        if plan.engines_waiting:
            self.progress.say(
                f"Note: {plan.engines_waiting} engine(s) are waiting for GPUs, and join when the cluster has them."
            )
        for one in self.runs:
            if not has_rows(one.output):
                one.transaction.begin()

    def begin(self) -> None:
        """Must come before each commit."""
        for run in self.runs:
            run.transaction.begin()

    def count(self, finished: Counted) -> None:
        tallies, readings = finished
        self.run.tally.readings.add(readings)
        if len(self.runs) > 1:
            self.tally.readings.add(readings)
        for number, tally in tallies.items():
            self.runs[number].tally.add(tally)
            self._breaker.note(tally.outcomes)
            if len(self.runs) > 1:
                self.tally.add(tally)

    def tick(self, commits: int) -> None:
        """An executor calls this several times a second. It raises if the run must stop."""
        self.run.signals.check()
        for run in self.runs:
            run.transaction.poll(commits)
        self.progress.todo, self.progress.still_counting = self.todo, not self.run.plan.survey.is_complete
        if time.monotonic() >= self._live_due:
            self._live_due = time.monotonic() + 1
            for run, live in zip(self.runs, self._live, strict=True):
                run.output.live = live.now(self.progress.phase)
                self.tally.readings.add(Readings(notices=run.plan.survey.notices))
        if self.tally.ended < self.todo:
            self._breaker.check(self.tally.examples)
