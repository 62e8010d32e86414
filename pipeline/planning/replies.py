"""The replies of earlier steps, as columns of a later step's rows."""

from dataclasses import replace
from typing import Any

from pipeline.sources.options import ReadOptions
from pipeline.sources.row import Row
from stages.chat.expressions import fields_in
from stages.core.errors import RowError
from stages.core.record import Record

STEP_FAILED, PENDING = "step_failed", "pending"

# What became of a row in a step: its reply, null if it was skipped, or a dict that says why it failed.
# Text that a function returned is in a list.
Outcome = str | list[str] | dict[str, Any] | None


def failed(kind: str, message: str, retryable: bool) -> Outcome:
    return {"message": f"{kind}: {message}"[:500], "retryable": retryable}


def outcome_of(record: Record) -> Outcome:
    if failure := record.failure:
        return None if record.skipped else failed(failure.kind, failure.message, failure.retryable)
    assert record.reply
    return [record.reply.text] if record.reply.is_text else record.reply.text


def with_replies(row: Row, reading: ReadOptions, outcomes: dict[str, Outcome]) -> Row:
    """A step that has no outcome yet leaves the row pending."""
    if not reading.mode.reads or row.error:
        return row
    row = replace(row, columns=dict(row.columns))
    for name in reading.mode.reads:
        if name not in outcomes:
            row.error = RowError(PENDING, f"the step {name} has not done this row", retryable=True)
        elif isinstance(outcome := outcomes[name], dict):
            cause = f"the step {name} failed: {outcome['message']}"
            row.error = row.error or RowError(STEP_FAILED, cause, outcome["retryable"])
        elif isinstance(outcome, list):
            row.columns[name] = outcome[0]
        else:
            row.columns[name] = fields_in(outcome) if outcome and name in reading.structured_steps else outcome
    return row
