"""What a run has to do, found with no cluster and no model."""

import time
from dataclasses import dataclass

from pipeline.planning.ledger import Ledger
from pipeline.planning.resume import ChangedKeys, earlier_run
from pipeline.planning.survey import Survey, survey_input
from pipeline.sources.options import ReadOptions
from pipeline.store import ownership, rewriting
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.replacement import recover
from pipeline.store.versions import PartFormat, format_for_run
from pipeline.terminal import say
from stages.engines.checkpoint import Checkpoint, find_checkpoint
from stages.engines.options import ModelOptions
from stages.media.fetch import FetchOptions


@dataclass(frozen=True)
class PlanOptions:
    reading: ReadOptions
    fetch: FetchOptions
    model: ModelOptions
    changed_keys: ChangedKeys
    retry_all: bool


@dataclass(frozen=True)
class Plan:
    survey: Survey
    ledger: Ledger
    checkpoint: Checkpoint
    skipped: int  # rows whose results stay
    given_up: int  # rows whose errors stay
    recovered: int  # results that a killed run had yet to move to replaced/
    format: PartFormat
    started: float  # by `time.monotonic`


def plan_run(output: Output, options: PlanOptions, overwrite: bool) -> Plan:
    """First completes what a killed run left half done. Beyond that, it removes no row."""
    started = time.monotonic()
    ownership.check_parts(output)
    recovered = recover(output) if Manifest.load(output) else 0
    earlier = earlier_run(output, options.model, options.changed_keys, overwrite)

    def look() -> tuple[Ledger, Survey]:
        ledger = Ledger(output, fresh=not earlier, retry_all=options.retry_all)
        return ledger, survey_input(options.reading, options.fetch, output, ledger)

    ledger, survey = look()
    if new_ids := survey.new_ids:
        rewriting.rename_results(output, new_ids)
        say(f"Note: {len(new_ids):,} stored id(s) held *** for text that is no credential, and are whole again.")
        ledger, survey = look()
    checkpoint = earlier[1] if earlier else find_checkpoint(options.model)
    if earlier and earlier[0].model_files is None and checkpoint.files:
        say("Note: this output does not record its checkpoint's content. Today's is taken to be the same.")
    if changed := len(survey.recheck.changed):
        survey.notices.append(f"{changed:,} row(s) have changed, and are done again.")
    form = format_for_run(output, overwrite)
    return Plan(survey, ledger, checkpoint, ledger.with_results - changed, ledger.given_up, recovered, form, started)
