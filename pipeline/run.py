"""One run of a job, from the checks to the audit."""

import secrets
import tempfile
import time
import traceback
from contextlib import closing, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from pipeline import cluster, upkeep
from pipeline.bottleneck import Bottleneck, find_bottleneck
from pipeline.breaker import Breaker
from pipeline.config import Config
from pipeline.evaluation.score import print_scores, score
from pipeline.execute import drain
from pipeline.job import Job
from pipeline.ledger import Ledger
from pipeline.lock import locked
from pipeline.manifest import Manifest, Status
from pipeline.output import COMPARISON, REPORT, ROW_SCORES, SCORES, Output
from pipeline.progress import Progress
from pipeline.resources import Plan, plan_resources
from pipeline.result import RunFailedError, RunResult
from pipeline.resume import earlier_run
from pipeline.sink import Sink, Tally
from pipeline.summary import summary
from pipeline.survey import survey_input
from pipeline.terminal import chatter_to, say
from stages.address import redact, scheme_of
from stages.engines.checkpoint import find_checkpoint
from stages.errors import UsageError, first_line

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
    with locked(output, run_id) as held:
        result = _Run(job_type, config, overwrite, held, run_id).execute()
        if not config.evaluation.metrics:
            return result
        print_scores(scores := score(held, config.evaluation))
    values = {name: found.value for name, found in scores.metrics.items()}
    return replace(result, ok=result.ok and not scores.missed, scores=values)


class _Run:
    def __init__(self, job_type: type[Job], config: Config, overwrite: bool, output: Output, run_id: str) -> None:
        """Makes every check that needs no cluster, and changes no row."""
        self._started = time.monotonic()
        self._config = config
        self._output = output
        earlier = earlier_run(output, config, overwrite)
        self._ledger = Ledger(output, fresh=not earlier, retry_all=config.retry == "all")
        self._survey = survey_input(config, self._ledger)
        self._skipped, self._given_up = self._ledger.done, self._ledger.given_up
        # An earlier run's commit stands, so a model that has moved on the hub does not mix into its folder.
        self._job = job_type(config, earlier.checkpoint if earlier else find_checkpoint(config.model))
        self._manifest = Manifest.start(run_id, config, self._job.checkpoint)
        self._manifest.timings["survey"] = round(time.monotonic() - self._started, 3)
        self._tally = Tally()
        self._tally.readings.notices += self._survey.notices
        if self._ledger.changed:
            self._tally.readings.notices.append(f"{self._ledger.changed:,} row(s) have changed, and are done again.")
        self._log = Path(tempfile.gettempdir(), f"panscan-{run_id}.log")
        self._begun = False
        self._bottleneck: Bottleneck | None = None

    def execute(self) -> RunResult:
        try:
            upkeep.finish_merge(self._output)
            if self._survey.work:
                with chatter_to(self._log), Progress(self._survey.todo, self._skipped, self._tally) as progress:
                    self._process(progress)
            self._begin()
            if self._config.output.compact:
                upkeep.compact(self._output, self._manifest.run_id)
            return self._finish()
        except BaseException as error:
            with suppress(Exception):  # the store may be the very thing that failed
                if self._begun or self._output.names("runs"):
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

    def _process(self, progress: Progress) -> None:
        config, work, tally, run_id = self._config, self._survey.work, self._tally, self._manifest.run_id
        only_retries = all(len(part.keys) == len(part.failed_before) for part in work)
        breaker = Breaker(config.stop_after_failures)

        def tick() -> None:
            progress.update()
            if tally.done + tally.failed < self._survey.todo:
                breaker.check(tally.examples)

        with cluster.connected() as attached:
            from pipeline import graph  # imports Ray, which must come after the cluster's settings

            plan = self._plan(attached, progress)
            progress.begin(self._job.checkpoint.name, self._manifest.config["model"]["base_url"], plan, self._log)
            if not self._output.parts("data") and not self._output.parts("errors"):
                self._begin()
            with closing(Sink(self._output, config.output, run_id, tally, breaker, plan)) as sink:
                drain(graph.build(self._job, work, plan, run_id, eager=not only_retries), sink, self._begin, tick)
            self._manifest.timings["last_commit"] = datetime.now(UTC).isoformat(timespec="milliseconds")
            self._bottleneck = find_bottleneck(tally.readings, plan)

    def _plan(self, attached: bool, progress: Progress) -> Plan:
        from pipeline import nodes

        if attached:
            nodes.await_room(self._config.pools, progress.waiting)
            paths = [self._survey.work[0].shard.files[0].address, self._config.model.folder]
            nodes.check_reach(self._output, [path for path in paths if path and scheme_of(path) == "file"])
        plan = plan_resources(self._config.pools, nodes.alive(), self._survey.todo, can_grow=attached)
        if attached and plan.gpus_per_engine:
            progress.has_gpus = lambda: any(node.gpus for node in nodes.alive())
        return plan

    def _begin(self) -> None:
        """Makes the folder this run's. Old rows stay until the model has shown that it works."""
        if not self._begun:
            self._output.remove_drafts()
            for stale in (SCORES, ROW_SCORES, REPORT, COMPARISON) if self._survey.work else ():
                self._output.remove(stale)
            self._ledger.make_way()
            self._begun = True
            self._save("running")

    def _finish(self) -> RunResult:
        audit = self._ledger.audit([part.keys for part in self._survey.work])
        if audit.missing or audit.doubled:
            raise RunFailedError(
                f"the audit of {self._output} found {audit.missing:,} input id(s) missing and {audit.doubled:,} "
                "stored twice; did the input change during the run, or were parts copied in by hand?"
            )
        if audit.unlisted:
            say(f"Note: {audit.unlisted:,} earlier result(s), whose ids are not in this input, were kept.")
        self._save("finished", audit.causes)
        result = RunResult(
            output=str(self._output),
            rows=self._survey.rows,
            done=audit.done,
            failed=audit.failed,
            skipped=self._skipped,
            errors=audit.causes,
            seconds=self._manifest.timings["seconds"],
            ok=audit.failed <= self._config.max_failed_fraction * self._survey.rows,
        )
        summary(result, self._tally, self._bottleneck, self._config)
        return result

    def _save(self, status: Status, causes: dict[str, int] | None = None) -> None:
        manifest, tally = self._manifest, self._tally
        manifest.status = status
        manifest.counts = {
            "rows": self._survey.rows,
            "done": self._skipped + tally.done,
            "failed": self._given_up + tally.failed,
            "skipped": self._skipped,
            "changed": self._ledger.changed,
            "chats": self._survey.chats,
        } | dict(sorted(tally.readings.counts.items()))
        manifest.errors = dict(tally.causes.most_common()) if causes is None else causes
        manifest.timings["seconds"] = round(time.monotonic() - self._started, 3)
        manifest.timings["stages"] = {name: round(seconds, 3) for name, seconds in tally.readings.seconds.items()}
        manifest.bottleneck = asdict(self._bottleneck) if self._bottleneck else None
        manifest.notices = tally.readings.notices
        manifest.save(self._output, describes_folder=self._begun)
