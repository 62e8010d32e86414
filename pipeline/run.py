"""One run of a job, from the checks to the audit."""

import secrets
import tempfile
import time
import traceback
from contextlib import closing
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from pipeline import cluster, resume, schema
from pipeline.bottleneck import Bottleneck, find_bottleneck
from pipeline.config import Config
from pipeline.execute import drain
from pipeline.job import Job
from pipeline.keys import keys_of, occurrences
from pipeline.manifest import Manifest, Status
from pipeline.output import Output
from pipeline.progress import Progress
from pipeline.read import Work
from pipeline.resources import plan_resources
from pipeline.result import RunFailedError, RunResult
from pipeline.sink import Sink, Tally
from pipeline.summary import summary
from pipeline.survey import survey_input
from pipeline.terminal import chatter_to, say
from stages.address import redact
from stages.engines.checkpoint import find_checkpoint
from stages.errors import UsageError, first_line


def run(config: Config, *, overwrite: bool = False) -> RunResult:
    """Runs a job, or what is missing of it. Progress goes to standard error."""
    return Run(config, overwrite).execute()


class Run:
    def __init__(self, config: Config, overwrite: bool = False, job_type: type[Job] = Job) -> None:
        """Makes every check that needs no cluster, and writes nothing."""
        self._started = time.monotonic()
        self._config = config
        self._output = Output(config.output.path)
        self._earlier = resume.earlier_run(self._output, config, overwrite)
        self._survey = survey_input(config)
        # An earlier run's commit stands, so a model that has moved on the hub does not mix into its folder.
        self._job = job_type(config, self._earlier.checkpoint if self._earlier else find_checkpoint(config.model))
        now = datetime.now(UTC)
        self._manifest = Manifest.start(f"{now:%Y%m%dT%H%M%S}-{secrets.token_hex(3)}", config, self._job.checkpoint)
        self._tally = Tally()
        self._tally.readings.notices += self._survey.notices
        self._log = Path(tempfile.gettempdir(), f"panscan-{self._manifest.run_id}.log")
        self._begun = False
        self._skipped = 0
        self._bottleneck: Bottleneck | None = None

    def execute(self) -> RunResult:
        self._output.check_writable()
        work = resume.remaining(
            self._survey, resume.stored_keys(self._output, "data") if self._earlier else keys_of([])
        )
        todo = sum(len(part.keys) for part in work)
        self._skipped = self._survey.rows - todo
        try:
            if work:
                with chatter_to(self._log), Progress(todo, self._skipped, self._tally) as progress:
                    self._process(work, todo, progress)
            self._begin()
            return self._finish()
        except BaseException as error:
            self._record_stop("interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed")
            cause = getattr(error, "cause", None) or error  # Ray wraps the error of a task
            if isinstance(cause, UsageError):
                raise UsageError(str(cause).partition("\n")[0]) from None  # without the advice that Ray adds
            if isinstance(error, RunFailedError) or not isinstance(error, Exception):
                raise
            with self._log.open("a") as log:
                log.write(redact(traceback.format_exc()))
            message = f"{type(cause).__name__}: {redact(first_line(cause))} (the details are in {self._log})"
            raise RunFailedError(message) from error

    def _process(self, work: list[Work], todo: int, progress: Progress) -> None:
        failed_before = resume.stored_keys(self._output, "errors") if self._earlier else keys_of([])
        only_retries = all(occurrences(part.keys, failed_before).all() for part in work)
        with cluster.connected() as nodes:
            from pipeline import graph  # imports Ray, which must come after the cluster's settings

            plan = plan_resources(self._config.resources, nodes, todo)
            progress.begin(self._job.checkpoint.name, plan, self._log)
            if not self._output.parts("data") and not self._output.parts("errors"):
                self._begin()
            with closing(Sink(self._config.output, self._manifest.run_id, self._tally, plan.readers // 2)) as sink:
                drain(graph.build(self._job, work, plan, eager=not only_retries), sink, self._begin, progress.update)
            self._manifest.timings["last_commit"] = datetime.now(UTC).isoformat(timespec="milliseconds")
            self._bottleneck = find_bottleneck(self._tally.readings, plan)

    def _begin(self) -> None:
        """Makes the folder this run's. Old rows stay until the model has shown that it works."""
        if not self._begun:
            if not self._earlier:
                self._output.clear("data", schema.DATA)
            self._output.clear("errors", schema.ERRORS)
            self._output.remove_drafts()
            self._save("running")
            self._begun = True

    def _finish(self) -> RunResult:
        audit = resume.audit(self._survey, self._output)
        if audit.missing or audit.doubled:
            raise RunFailedError(
                f"the audit of {self._output} found {audit.missing:,} input id(s) missing and {audit.doubled:,} "
                "stored twice; did the input change, or another run write there, during this one?"
            )
        if audit.unlisted:
            say(f"Note: {audit.unlisted:,} earlier result(s), whose ids are not in this input, were kept.")
        self._save("finished")
        result = RunResult(
            output=str(self._output),
            rows=self._survey.rows,
            done=audit.done,
            failed=audit.failed,
            skipped=self._skipped,
            errors=self._manifest.errors,
            seconds=self._manifest.timings["seconds"],
            ok=audit.failed <= self._config.max_failed_fraction * self._survey.rows,
        )
        summary(result, self._tally, self._bottleneck, self._config)
        return result

    def _record_stop(self, status: Status) -> None:
        if self._begun:
            try:
                self._save(status)
            except OSError:  # the store may be the very thing that failed
                return

    def _save(self, status: Status) -> None:
        manifest, tally = self._manifest, self._tally
        manifest.status = status
        rows = {"rows": self._survey.rows, "done": self._skipped + tally.done, "failed": tally.failed}
        manifest.counts = (
            rows | {"skipped": self._skipped, "chats": self._survey.chats} | dict(sorted(tally.readings.counts.items()))
        )
        manifest.errors = dict(tally.causes.most_common())
        manifest.timings["seconds"] = round(time.monotonic() - self._started, 3)
        manifest.timings["stages"] = {name: round(seconds, 3) for name, seconds in tally.readings.seconds.items()}
        manifest.bottleneck = asdict(self._bottleneck) if self._bottleneck else None
        manifest.notices = tally.readings.notices
        manifest.save(self._output)
