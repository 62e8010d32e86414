"""What both executors are given, and the bookkeeping that they share."""

from dataclasses import dataclass

from pipeline.execution.job import Job
from pipeline.execution.run_state import RunState
from pipeline.monitoring.circuit_breaker import CircuitBreaker
from pipeline.monitoring.progress import Progress
from pipeline.monitoring.tally import Tally
from pipeline.planning.resources import ResourceOptions, ResourcePlan
from pipeline.planning.resume import has_results
from pipeline.store.output import OutputOptions
from stages.core.meter import Meter


@dataclass(frozen=True)
class ExecutionOptions:
    resources: ResourceOptions
    pool_keys: list[str]  # the pool sizes that the user set
    output: OutputOptions
    stop_after_failures: int


class Execution:
    def __init__(self, job: Job, run: RunState, options: ExecutionOptions, progress: Progress) -> None:
        self.job = job
        self.run = run
        self.options = options
        self.progress = progress
        self.work = run.plan.survey.work
        self.todo = run.plan.survey.todo
        # If every row has failed before, the model is loaded only once one of them gets as far as needing it.
        self.eager = any(len(part.keys) > len(part.failed_before) for part in self.work)
        self.meter = Meter()  # for what happens in this process
        progress.statuses = [self.meter.status]
        self._breaker = CircuitBreaker(options.stop_after_failures)

    def start(self, plan: ResourcePlan) -> None:
        """Says what is about to run, and takes the folder at once if it has no rows to lose."""
        run, pool = self.run, plan.engine
        size = f"{pool.actors} to {pool.most}" if pool.most > pool.actors else pool.actors
        gpus = "the GPU" if plan.local else f"{size} GPU actor(s)"
        place = gpus if plan.gpus_per_engine else run.manifest.config["model"]["base_url"] or "the CPU"
        earlier = f" ({run.plan.skipped:,} done before)" if run.plan.skipped else ""
        self.progress.say(
            f"{self.todo:,} row(s) to do{earlier}, with {run.plan.checkpoint.name} on {place}. Log: {run.log}"
        )
        if plan.engines_waiting:
            self.progress.say(
                f"Note: {plan.engines_waiting} engine(s) are waiting for GPUs, and join when the cluster has them."
            )
        if not has_results(run.output) and not run.output.parts("errors"):
            run.transaction.begin()

    def count(self, finished: Tally) -> None:
        self.run.tally.add(finished)
        self._breaker.note(finished.outcomes)

    def tick(self, commits: int) -> None:
        """An executor calls this several times a second. It raises if the run must stop."""
        tally = self.run.tally
        self.run.signals.check()
        self.run.transaction.poll(commits)
        if tally.done + tally.failed < self.todo:
            self._breaker.check(tally.examples)
