"""One run's record: its counts, its changes to the folder, and its `run.json`, however it ends."""

import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from pipeline.errors import RunFailedError, best_effort
from pipeline.execution.signals import Signals
from pipeline.monitoring.bottleneck import Bottleneck
from pipeline.monitoring.summary import notes_on_results, print_summary
from pipeline.monitoring.tally import Tally
from pipeline.monitoring.watchdog import HungError
from pipeline.planning.ledger import Audit
from pipeline.planning.plan import Plan
from pipeline.planning.transaction import Transaction
from pipeline.result import RunResult
from pipeline.store.manifest import Manifest, Status, outdated_note
from pipeline.store.output import Output
from pipeline.terminal import say
from stages.core.errors import UsageError, first_line
from stages.engines.base import EngineDiedError
from stages.io.address import redact
from stages.io.outage import OutageError


def log_of(run_id: str) -> Path:
    return Path(tempfile.gettempdir(), f"panscan-{run_id}.log")


class RunState:
    def __init__(self, output: Output, run_id: str, plan: Plan, signals: Signals) -> None:
        self.output = output
        self.plan = plan
        self.signals = signals
        self.manifest = Manifest.start(run_id, plan.resumed.config, plan.resumed.checkpoint, plan.format.version)
        self.manifest.settings_id, self.manifest.redone_with = plan.resumed.settings_id, plan.resumed.redone_with
        self.manifest.timings["survey"] = round(time.monotonic() - plan.started, 3)
        self.transaction = Transaction(output, run_id, plan, lambda: self.save("running"))
        self.tally = Tally()
        self.tally.readings.notices += plan.survey.notices
        self.log = log_of(run_id)
        self.pass_tally = self.tally  # of all the steps that share its engine
        self._ended = False
        self.bottleneck: Bottleneck | None = None

    def __enter__(self) -> "RunState":
        return self

    def __exit__(self, _kind: type | None, error: BaseException | None, _traceback: object) -> None:
        """After a failure or an interruption, leaves the folder in order and the error in one line."""
        if error is None or self._ended:
            return
        self.signals.defer()
        self.manifest.engine_died = isinstance(error, EngineDiedError)
        with best_effort("put the output in order, which the next run will do"):
            self.transaction.abandon()
        with best_effort("record how the run ended"):
            if self.transaction.begun or self.output.listing("runs"):
                self.save("interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed")
        cause = getattr(error, "cause", None) or error  # Ray wraps the error of a task
        if isinstance(cause, UsageError | RunFailedError | OutageError):
            kind = UsageError if isinstance(cause, UsageError) else RunFailedError
            raise kind(str(cause).partition("\n")[0]) from None  # without the advice that Ray adds
        if isinstance(error, Exception):
            with suppress(OSError), self.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(redact("".join(traceback.format_exception(error))))
            what = "the engine died" if self.manifest.engine_died else type(cause).__name__
            what = "a stage hung" if isinstance(error, HungError) else what
            message = f"{what}: {redact(first_line(cause))} (the details are in {self.log})"
            raise RunFailedError(message) from error

    def audit(self, max_failed_fraction: float) -> RunResult:
        """Checks that every id of the input is stored once, and then records and prints the outcome."""
        (survey := self.plan.survey).join()
        if owns_folder := self.transaction.owns_folder:
            audit, causes = self.plan.ledger.audit(survey.surveyed)
        else:
            audit, causes = Audit(failed=self.tally.failed), dict(self.tally.causes)
        if audit.missing or audit.doubled:
            raise RunFailedError(
                f"the audit of {self.output} found {audit.missing:,} input id(s) missing and {audit.doubled:,} "
                "stored twice; did the input change during the run, or were parts copied in by hand?"
            )
        if audit.unlisted:
            say(f"Note: {audit.unlisted:,} earlier result(s), whose ids are not in this input, were kept.")
        if audit.outdated:
            self.tally.readings.counts["outdated"] = audit.outdated
            say(f"Note: {outdated_note(audit.outdated)}")
        self.save("finished" if owns_folder else "failed", causes)
        self._ended = True
        result = RunResult(
            output=str(self.output),
            rows=survey.rows,
            done=audit.done,
            failed=audit.failed,
            skipped=self.plan.done_before,
            errors=causes,
            seconds=self.manifest.timings["seconds"],
            ok=owns_folder and audit.failed <= max_failed_fraction * (survey.rows - audit.filtered),
            filtered=audit.filtered,
        )
        notes = notes_on_results(result.output, self.manifest.counts, survey.recheck.first_unchecked, owns_folder)
        if self.plan.format.version == 1 and any(
            map(self.tally.readings.counts.get, ("replies_with_reasoning", "clips", "rows_with_samples"))
        ):
            notes.append(
                "This folder is in format 1, which has no `reasoning`, `responses` or `video_info`. A new one has them."
            )
        print_summary(result, self.tally, self.pass_tally, self.bottleneck, max_failed_fraction, notes)
        return result

    def save(self, status: Status, causes: dict[str, int] | None = None) -> None:
        manifest, tally, plan, recheck = self.manifest, self.tally, self.plan, self.plan.survey.recheck
        manifest.status = status
        manifest.counts = {
            "rows": plan.survey.rows,
            "done": plan.done_before + tally.done,
            "failed": plan.ledger.counts["given_up"] + tally.failed,
            "filtered": plan.ledger.counts["filtered"] + tally.filtered,
            "skipped": plan.done_before,
            "changed": plan.survey.changed,
            "replaced": plan.recovered + self.transaction.replaced,
            "refreshed": recheck.new_inputs,
            "unchecked": recheck.unchecked,
            "chats": plan.survey.chats,
        } | dict(sorted(tally.readings.counts.items()))
        if unread := len(plan.planner.shards) - len(plan.survey.surveyed) if not plan.reading.input.limit else 0:
            manifest.counts["uncounted_shards"] = unread
        manifest.errors = dict(tally.causes.most_common()) if causes is None else causes
        manifest.timings["seconds"] = round(time.monotonic() - plan.started, 3)
        manifest.timings["stages"] = {name: round(seconds, 3) for name, seconds in tally.readings.seconds.items()}
        manifest.bottleneck = asdict(self.bottleneck) if self.bottleneck else None
        manifest.notices = tally.readings.notices
        manifest.save(self.output, describes_folder=self.transaction.owns_folder)
