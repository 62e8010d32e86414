"""One run of a job, from the checks to the audit."""

import secrets
import tempfile
import time
import traceback
from contextlib import closing, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from pipeline.config.model import Config
from pipeline.evaluation.score import print_scores, score
from pipeline.execution.job import Job
from pipeline.execution.ray import cluster
from pipeline.execution.ray.executor import drain
from pipeline.execution.ray.sink import Sink, Tally
from pipeline.execution.signals import Signals
from pipeline.monitoring.bottleneck import Bottleneck, find_bottleneck
from pipeline.monitoring.circuit_breaker import CircuitBreaker
from pipeline.monitoring.progress import Progress
from pipeline.monitoring.summary import notes_on_results, summary
from pipeline.planning.ledger import Audit, Ledger
from pipeline.planning.resources import ResourcePlan, plan_resources
from pipeline.planning.resume import earlier_run, has_results
from pipeline.planning.survey import survey_input
from pipeline.planning.transaction import Transaction
from pipeline.result import RunFailedError, RunResult
from pipeline.store import ownership, rewriting
from pipeline.store.lock import locked
from pipeline.store.manifest import Manifest, Status
from pipeline.store.output import ROW_SCORES, SCORES, Output
from pipeline.store.replacement import recover
from pipeline.terminal import chatter_to, say
from stages.core.errors import UsageError, first_line
from stages.engines.checkpoint import find_checkpoint
from stages.io.address import redact, scheme_of

_UPLOADED = "/runtime_resources/working_dir_files/"  # where Ray unpacks a job's folder, and later deletes it


def run(config: Config, *, overwrite: bool = False) -> RunResult:
    """Runs a job, or what is missing of it. Progress goes to standard error."""
    return run_as(Job, config, overwrite)


def run_as(job_type: type[Job], config: Config, overwrite: bool = False) -> RunResult:
    output = Output(config.output.path)
    if _UPLOADED in output.address:
        raise UsageError(
            f"output.path: {config.output.path} lies in the job's uploaded folder, which Ray deletes; "
            "give an absolute path that all nodes share, or a URL such as s3://bucket/folder"
        )
    run_id = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(3)}"
    with Signals() as signals, locked(output, run_id) as held:
        result = (attempt := _Run(job_type, config, overwrite, held, run_id)).execute(signals)
        if not config.evaluation.metrics or not attempt.transaction.owns_folder:
            return result
        print_scores(scores := score(held, config.evaluation))
    values = {name: found.value for name, found in scores.metrics.items()}
    return replace(result, ok=result.ok and not scores.missed, scores=values)


class _Run:
    def __init__(self, job_type: type[Job], config: Config, overwrite: bool, output: Output, run_id: str) -> None:
        """Makes every check that needs no cluster, once the folder is as this version would have left it."""
        self._started = time.monotonic()
        self._config = config
        self._output = output
        ownership.check_parts(output)
        if config.evaluation.metrics:
            ownership.check_replaceable(output, SCORES, ROW_SCORES)
        self._recovered = recover(output) if Manifest.load(output) else 0
        earlier = earlier_run(output, config, overwrite)
        self._ledger = Ledger(output, fresh=not earlier, retry_all=config.retry == "all")
        self._survey = survey_input(config, self._ledger)
        if new_ids := self._survey.new_ids:
            rewriting.rename_results(output, new_ids)
            say(f"Note: {len(new_ids):,} stored id(s) held *** for text that is no credential, and are whole again.")
            self._ledger = Ledger(output, fresh=False, retry_all=config.retry == "all")
            self._survey = survey_input(config, self._ledger)
        recheck = self._survey.recheck
        self._skipped, self._given_up = self._ledger.with_results - len(recheck.changed), self._ledger.given_up
        self._job = job_type(config, earlier[1] if earlier else find_checkpoint(config.model))
        self._manifest = Manifest.start(run_id, config, self._job.checkpoint)
        self._manifest.timings["survey"] = round(time.monotonic() - self._started, 3)
        self.transaction = Transaction(
            output, run_id, self._ledger, recheck, bool(self._survey.work), lambda: self._save("running")
        )
        self._tally = Tally()
        self._tally.readings.notices += self._survey.notices
        if len(recheck.changed):
            self._tally.readings.notices.append(f"{len(recheck.changed):,} row(s) have changed, and are done again.")
        if earlier and earlier[0].model_files is None and self._job.checkpoint.files:
            say("Note: this output does not record its checkpoint's content. Today's is taken to be the same.")
        self._log = Path(tempfile.gettempdir(), f"panscan-{run_id}.log")
        self._bottleneck: Bottleneck | None = None

    def execute(self, signals: Signals) -> RunResult:
        try:
            self.transaction.refresh()
            if self._survey.work:
                with chatter_to(self._log), Progress(self._survey.todo, self._skipped, self._tally) as progress:
                    self._process(progress, signals)
                signals.resume()
            self.transaction.finish(self._config.output.compact)
            return self._finish()
        except BaseException as error:
            signals.defer()
            with suppress(Exception):  # the store may be the very thing that failed, and the next run recovers
                self.transaction.abandon()
            with suppress(Exception):
                if self.transaction.begun or self._output.listing("runs"):
                    self._save("interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed")
            cause = getattr(error, "cause", None) or error  # Ray wraps the error of a task
            if isinstance(cause, UsageError | RunFailedError):
                kind = UsageError if isinstance(cause, UsageError) else RunFailedError
                raise kind(str(cause).partition("\n")[0]) from None  # without the advice that Ray adds
            if not isinstance(error, Exception):
                raise
            with suppress(OSError), self._log.open("a") as log:
                log.write(redact(traceback.format_exc()))
            message = f"{type(cause).__name__}: {redact(first_line(cause))} (the details are in {self._log})"
            raise RunFailedError(message) from error

    def _process(self, progress: Progress, signals: Signals) -> None:
        config, work, tally, run_id = self._config, self._survey.work, self._tally, self._manifest.run_id
        only_retries = all(len(part.keys) == len(part.failed_before) for part in work)
        breaker = CircuitBreaker(config.stop_after_failures)

        def tick() -> None:
            signals.check()
            progress.update()
            self.transaction.poll(sink.commits)
            if tally.done + tally.failed < self._survey.todo:
                breaker.check(tally.examples)

        with cluster.connected() as attached:
            from pipeline.execution.ray import graph  # imports Ray, which must come after the cluster's settings

            plan = self._plan(attached, progress)
            progress.begin(self._job.checkpoint.name, self._manifest.config["model"]["base_url"], plan, self._log)
            if not has_results(self._output) and not self._output.parts("errors"):
                self.transaction.begin()
            signals.defer()
            with closing(Sink(self._output, config.output, run_id, tally, breaker, plan)) as sink:
                dataset = graph.build(self._job, work, plan, run_id, eager=not only_retries)
                drain(dataset, sink, self.transaction.begin, tick)
            self._manifest.timings["last_commit"] = datetime.now(UTC).isoformat(timespec="milliseconds")
            self._bottleneck = find_bottleneck(tally.readings, plan)

    def _plan(self, attached: bool, progress: Progress) -> ResourcePlan:
        from pipeline.execution.ray import nodes

        if attached:
            nodes.await_room(self._config.pools, progress.waiting)
            paths = [self._survey.work[0].shard.files[0].address, self._config.model.folder]
            nodes.check_reach(self._output, [path for path in paths if path and scheme_of(path) == "file"])
        plan = plan_resources(self._config.pools, nodes.alive(), self._survey.todo, can_grow=attached)
        if attached and plan.gpus_per_engine:
            progress.has_gpus = lambda: any(node.gpus for node in nodes.alive())
        return plan

    def _finish(self) -> RunResult:
        if owns_folder := self.transaction.owns_folder:
            audit = self._ledger.audit([part.keys for part in self._survey.work])
        else:
            audit = Audit(0, self._tally.failed, 0, 0, 0, dict(self._tally.causes))
        if audit.missing or audit.doubled:
            raise RunFailedError(
                f"the audit of {self._output} found {audit.missing:,} input id(s) missing and {audit.doubled:,} "
                "stored twice; did the input change during the run, or were parts copied in by hand?"
            )
        if audit.unlisted:
            say(f"Note: {audit.unlisted:,} earlier result(s), whose ids are not in this input, were kept.")
        self._save("finished" if owns_folder else "failed", audit.causes)
        result = RunResult(
            output=str(self._output),
            rows=self._survey.rows,
            done=audit.done,
            failed=audit.failed,
            skipped=self._skipped,
            errors=audit.causes,
            seconds=self._manifest.timings["seconds"],
            ok=owns_folder and audit.failed <= self._config.max_failed_fraction * self._survey.rows,
        )
        notes = notes_on_results(
            result.output, self._manifest.counts, self._survey.recheck.first_unchecked, owns_folder
        )
        summary(result, self._tally, self._bottleneck, self._config, notes)
        return result

    def _save(self, status: Status, causes: dict[str, int] | None = None) -> None:
        manifest, tally = self._manifest, self._tally
        manifest.status = status
        manifest.counts = {
            "rows": self._survey.rows,
            "done": self._skipped + tally.done,
            "failed": self._given_up + tally.failed,
            "skipped": self._skipped,
            "changed": len(self._survey.recheck.changed),
            "replaced": self._recovered + self.transaction.replaced,
            "refreshed": self._survey.recheck.new_inputs,
            "unchecked": self._survey.recheck.unchecked,
            "chats": self._survey.chats,
        } | dict(sorted(tally.readings.counts.items()))
        manifest.errors = dict(tally.causes.most_common()) if causes is None else causes
        manifest.timings["seconds"] = round(time.monotonic() - self._started, 3)
        manifest.timings["stages"] = {name: round(seconds, 3) for name, seconds in tally.readings.seconds.items()}
        manifest.bottleneck = asdict(self._bottleneck) if self._bottleneck else None
        manifest.notices = tally.readings.notices
        manifest.save(self._output, describes_folder=self.transaction.owns_folder)
