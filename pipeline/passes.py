"""Runs a job's steps, a pass over the input at a time, each into an ordinary output folder."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from pipeline.config import parts
from pipeline.config.model import Config
from pipeline.config.recipe import Step, lead_of
from pipeline.config.stored import resolved
from pipeline.errors import best_effort
from pipeline.execution.chain import StepJob
from pipeline.execution.execute import execute
from pipeline.execution.job import Job
from pipeline.execution.ray.tasks import start_tasks
from pipeline.execution.run_state import RunState, log_of
from pipeline.execution.shared_pass import SharedPass
from pipeline.execution.signals import Signals
from pipeline.planning.earlier_steps import EarlierStep
from pipeline.planning.input_checks import check_columns
from pipeline.planning.plan import Plan, plan_run
from pipeline.planning.planner import Planner
from pipeline.planning.resume import has_rows
from pipeline.result import RunResult
from pipeline.sources.listing import list_input
from pipeline.store.lock import locked
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.ownership import remove_derived
from pipeline.store.whole import count_whole
from pipeline.terminal import say
from stages.core.errors import UsageError
from stages.engines.checkpoint import Checkpoint, find_checkpoint


class Passes:
    def __init__(
        self,
        job_type: type[Job],
        steps: list[Step],
        output: Output,
        run_id: str,
        signals: Signals,
        stack: ExitStack,
        overwrite: bool,
        redo: str | None,
    ) -> None:
        """The steps' locks, and a cluster that planning starts, last as long as the stack."""
        self.output, self.run_id = output, run_id
        self.results: dict[str, RunResult] = {}
        self.owns_folders = True
        self.outdated = 0  # results that a changed step has kept
        self.before_changes = lambda changes_rows: None
        self._job_type, self._steps, self._signals = job_type, steps, signals
        self._options = partial(parts.plan_options, overwrite=overwrite, redo=redo)
        self._plans: dict[str, Plan] = {}
        self._outputs = {
            step.name: stack.enter_context(locked(Output(step.config.output.path), run_id)) if step.name else output
            for step in steps
        }
        first, everything = steps[0].config, [output, *self._outputs.values()]
        listing = list_input(first.input, lambda address: any(one.holds(address) for one in everything))
        tasks = partial(start_tasks, stack, output, log_of(run_id), signals)
        self._planner = Planner(listing, first.input, None if first.resources.executor == "local" else tasks, True)

    @property
    def result(self) -> RunResult:
        return self.results[""]

    @property
    def chats(self) -> int:
        """Rows whose own chat is the first step's prompt."""
        return 0 if self._steps[0].reading.mode.own_prompt else self._plans[self._steps[0].name].survey.chats

    def run(self, steps: list[Step]) -> None:
        if not self.owns_folders:  # later steps would read the replies that `--overwrite` was to discard
            return
        if steps[0].name:
            say(f"Step{'s' * (len(steps) > 1)} {', '.join(step.name for step in steps)}:")
        for step in steps:
            self._plan(step)
        with ExitStack() as stack:
            runs = {step.name: stack.enter_context(self._state_of(step)) for step in steps}
            self.before_changes(any(run.transaction.changes_rows for run in runs.values()))
            for run in runs.values():
                run.transaction.refresh()
            if busy := [step for step in steps if runs[step.name].plan.survey.work]:
                options = parts.execution_options(lead_of(busy).config)
                execute(self._job_of(busy), [runs[step.name] for step in busy], options)
            for step in steps:
                (run := runs[step.name]).transaction.finish(step.config.output.compact)
                if len(steps) > 1:
                    say(f"{step.name}:")
                self.results[step.name] = run.audit(step.config.max_failed_fraction)
                self.outdated += run.manifest.counts.get("outdated", 0)
                self.owns_folders &= run.transaction.owns_folder
        if steps[-1] is self._steps[-1]:
            for output in self._outputs.values():
                self._planner.clear(output)

    def _plan(self, step: Step) -> None:
        first = next((plan.survey.surveyed for plan in self._plans.values()), None)
        earlier = [
            EarlierStep(
                name, self._outputs[name], plan.resumed.accepted, {} if name in self.results else plan.survey.by_shard
            )
            for name, plan in self._plans.items()
            if name in step.reading.mode.reads
        ]
        plan = self._plans[step.name] = plan_run(
            self._outputs[step.name], self._planner, self._options(step), earlier, first
        )
        for later in self._steps[1:] if not first else ():  # before any model is loaded
            try:
                check_columns(plan.survey.surveyed, later.reading)
                if later.is_function or not Manifest.load(self._outputs[later.name]):
                    find_checkpoint(later.config.model)
            except UsageError as error:
                raise UsageError(f"steps.{later.name}: {error}") from None

    def _state_of(self, step: Step) -> RunState:
        return RunState(self._outputs[step.name], self.run_id, self._plans[step.name], self._signals)

    def _job_of(self, steps: list[Step]) -> Job:
        jobs = {}
        for step in steps:
            plan, kind = self._plans[step.name], Job if step.is_function else self._job_type
            jobs[step.name] = parts.make_job(step.config, plan.resumed.checkpoint, kind, plan.reading)
        lead = jobs[lead_of(steps).name]
        return SharedPass.of([StepJob(*item) for item in jobs.items()], lead) if len(steps) > 1 else lead


@contextmanager
def whole_recipe(config: Config, passes: Passes) -> Iterator[None]:
    """For a job with steps: keeps the `run.json` above their folders, and sums them up."""
    if not config.steps:
        yield
        return
    output, started = passes.output, time.monotonic()
    earlier = Manifest.load(output)
    if has_rows(output):
        raise UsageError(f"output.path: {output} holds the rows of a job with no steps; choose another folder")
    manifest = Manifest.start(passes.run_id, resolved(config), Checkpoint(config.model.name))
    saved = False

    def before_changes(changes_rows: bool) -> None:
        nonlocal saved
        manifest.save(output)
        saved = True
        if changes_rows or (earlier and earlier.steps != manifest.steps):
            remove_derived(output)

    passes.before_changes = before_changes
    try:
        yield
    except BaseException as error:
        manifest.status = "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"
        with best_effort("record how the run ended"):
            if saved:
                manifest.save(output)
        raise
    results = dict(passes.results)
    rows, (failed, filtered) = next(iter(results.values())).rows, count_whole(output, list(results))
    errors = Counter(
        {f"{name}: {cause}": count for name, one in results.items() for cause, count in one.errors.items()}
    )
    done, seconds = rows - failed - filtered, round(time.monotonic() - started, 3)
    before, ok = min(one.skipped for one in results.values()), all(one.ok for one in results.values())
    passes.results[""] = RunResult(
        str(output), rows, done, failed, before, dict(errors), seconds, ok, {}, filtered, results
    )
    manifest.status, manifest.errors = "finished" if passes.owns_folders else "failed", dict(errors)
    manifest.counts = {"rows": rows, "done": done, "failed": failed, "filtered": filtered, "chats": passes.chats}
    manifest.counts["outdated"] = passes.outdated
    manifest.timings["seconds"] = seconds
    manifest.save(output)
    say(f"All steps: {done:,} of {rows:,} row(s) done, {failed:,} failed, {filtered:,} skipped. Output: {output}")
