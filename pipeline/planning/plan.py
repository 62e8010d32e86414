"""What a run has to do, found with no model."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pipeline.planning.earlier_steps import EarlierStep, gather_replies
from pipeline.planning.input_checks import columns_of
from pipeline.planning.input_index import Surveyed
from pipeline.planning.ledger import Ledger
from pipeline.planning.planner import Planner, TooLargeError
from pipeline.planning.resume import Asked, Resumed, has_rows, resume
from pipeline.planning.stored_index import Wanted
from pipeline.planning.survey import Survey
from pipeline.sources.listing import list_input
from pipeline.sources.options import ReadOptions
from pipeline.store import ownership, rewriting, schema
from pipeline.store.id_index import keys_of
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.replacement import keys_in, recover
from pipeline.store.shelf import has_index
from pipeline.store.versions import PartFormat, format_for_run
from pipeline.terminal import say
from stages.chat.filters import expression
from stages.core.errors import UsageError
from stages.media.fetch import FetchOptions


@dataclass(frozen=True)
class PlanOptions:
    reading: ReadOptions
    fetch: FetchOptions
    asked: Asked
    retry_all: bool


@dataclass(frozen=True)
class Plan:
    planner: Planner
    survey: Survey
    ledger: Ledger
    resumed: Resumed
    reading: ReadOptions
    recovered: int  # results that a killed run had yet to move to replaced/
    format: PartFormat
    started: float  # by `time.monotonic`

    @property
    def done_before(self) -> int:
        """Rows whose results stay."""
        return self.ledger.counts["results"] - self.survey.changed


def plan_run(
    output: Output,
    planner: Planner,
    options: PlanOptions,
    earlier: list[EarlierStep] | None = None,
    first_step: list[Surveyed] | None = None,
) -> Plan:
    """First completes what a killed run left half done. Beyond that, it removes no row.

    A step that reads `earlier` ones finds its rows' replies by the survey of the `first_step`.
    """
    started, asked = time.monotonic(), options.asked
    ownership.check_parts(output)
    recovered = recover(output) if Manifest.load(output) else 0
    resumed = resume(output, asked)
    reading, form = replace(options.reading, settings=resumed.current_id), format_for_run(output, asked.overwrite)
    if form.version == 1 and reading.generation.n > 1:
        raise UsageError(f"generation.n: {output} is in format 1, which has no column for several replies")
    redone = resumed.current_id if resumed.current_id != resumed.settings_id else None
    wanted = Wanted(resumed.accepted, asked.redo, redone, asked.step) if asked.redo else Wanted(resumed.accepted)

    def look() -> tuple[Ledger, Survey]:
        ledger = Ledger(output, planner, resumed.fresh, options.retry_all and not asked.redo, wanted)
        replies = gather_replies(earlier, first_step or [], planner, output) if earlier else None
        survey = Survey(planner, reading, options.fetch, output, ledger, replies)
        return ledger, survey.run(not asked.step and not has_rows(output), partial(_rename, output))

    if not first_step and (has_index(output) or planner.has_many_bytes):
        planner.grow()
    try:
        ledger, survey = look()
    except TooLargeError:
        planner.grow()
        ledger, survey = look()
    if asked.redo:
        _check_redo(asked.redo, [*columns_of(survey.surveyed), *reading.mode.reads], asked.step)
    survey.notices += resumed.notices
    if changed := len(survey.recheck.changed):
        survey.notices.append(f"{changed:,} row(s) have changed, and are done again.")
    if asked.redo:
        say(f"--redo matches {ledger.counts['stale']:,} result(s)" + (" that lack these settings." if redone else "."))
    return Plan(planner, survey, ledger, resumed, reading, recovered, form, started)


def survey_input(reading: ReadOptions, fetch: FetchOptions, output: Output, steps: Sequence[str] = ()) -> Survey:
    """In this process, as if the output were empty. It writes nothing."""
    outputs = [output, *(Output(f"{output.address}/{name}") for name in steps if name)]
    planner = Planner(list_input(reading.input, lambda address: any(o.holds(address) for o in outputs)), reading.input)
    return Survey(planner, reading, fetch, output, Ledger(output, planner, fresh=True)).run()


def _rename(output: Output, new_ids: dict[str, str]) -> None:
    if not new_ids:
        return
    stored = keys_in(output, output.parts("data"))
    mask = stored.find(keys_of(new_ids))[0] & ~stored.find(keys_of(new_ids.values()))[0]
    if new_ids := {former: new for (former, new), is_stored in zip(new_ids.items(), mask, strict=True) if is_stored}:
        rewriting.rename_results(output, new_ids)
        say(f"Note: {len(new_ids):,} stored id(s) held *** for text that is no credential, and are whole again.")


def _check_redo(redo: str, columns: list[str], step: str) -> None:
    """Another step may have the column that this one lacks."""
    known = [*schema.DATA.names, *schema.ERRORS.names, *columns]
    if (unknown := expression(redo).columns - set(known)) and not step:
        raise UsageError(
            f"--redo names the column {min(unknown)}; the output has: {', '.join(dict.fromkeys(known))[:600]}"
        )
