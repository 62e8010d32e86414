"""`scores.json` and `scores.parquet`."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field, ValidationError

from pipeline.evaluation.case import Case
from pipeline.evaluation.intervals import Score
from pipeline.evaluation.metrics import Floats, metric_named
from pipeline.evaluation.options import EvaluationOptions
from pipeline.store.output import LAST_SCORING, ROW_SCORES, SCORES, Output
from pipeline.store.ownership import are_scores
from pipeline.store.row_groups import write_tables
from stages.core.errors import UsageError

_FORMAT_VERSION = 1


class Counts(BaseModel):
    failed: int  # scored, as empty replies
    unreadable: int  # replies that name no one option
    no_reference: int = 0  # not scored

    def text(self) -> str:
        more = {"unreadable": self.unreadable, "not scored, for want of a reference": self.no_reference}
        return ", ".join([f"{self.failed:,} failed", *(f"{count:,} {what}" for what, count in more.items() if count)])


class Group(BaseModel):
    metrics: dict[str, Score]
    counts: Counts


class Scores(Group):
    format_version: int = _FORMAT_VERSION
    groups: dict[str, dict[str, Group]]  # by column, then by value
    evaluation: EvaluationOptions
    missed: list[str] = Field(default_factory=list)  # thresholds, in words
    notices: list[str] = Field(default_factory=list)

    @classmethod
    def load(cls, output: Output) -> "Scores | None":
        if not (content := output.read(SCORES)) or not are_scores(content):
            return None
        try:
            if (scores := cls.model_validate_json(content)).format_version == _FORMAT_VERSION:
                return scores
        except ValidationError:
            pass
        raise UsageError(f"{output}/{SCORES} is damaged, or from a newer panscan; delete it, and run `panscan score`")

    def save(self, output: Output, cases: list[Case], tallies: dict[str, Floats]) -> None:
        columns: dict[str, Any] = {
            name: [getattr(case, name) for case in cases] for name in ("id", "failed", "references")
        }
        for name, rows in tallies.items():
            columns[name] = pa.array(metric_named(name).row_value(rows), mask=~rows.any(1))
            columns[f"{name}_tallies"] = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
        table = pa.table(columns)
        output.write(LAST_SCORING, self.evaluation.model_dump_json().encode())  # kept when stale scores are removed
        output.remove(SCORES)  # written last: it marks scores.parquet as complete
        with output.writing(ROW_SCORES) as file:
            write_tables(file, [table], table.schema)
        output.write(SCORES, self.model_dump_json(indent=2).encode() + b"\n")


def last_settings(output: Output) -> dict[str, Any] | None:
    """The `evaluation` section of the last scoring."""
    if content := output.read(LAST_SCORING):
        try:
            return dict(json.loads(content))
        except (ValueError, TypeError):
            raise UsageError(f"{output}/{LAST_SCORING} is damaged; delete it") from None
    return scores.evaluation.model_dump(mode="json") if (scores := Scores.load(output)) else None


def row_scores(output: Output) -> pa.Table:
    """In the order of their ids."""
    if not output.exists(ROW_SCORES):
        raise UsageError(f"{output} has no {ROW_SCORES}: run `panscan score` on it")
    return pa.Table.from_batches(output.batches(ROW_SCORES))


def tallies_in(rows: pa.Table, name: str) -> Floats:
    return np.asarray(rows[f"{name}_tallies"].combine_chunks().flatten()).reshape(len(rows), -1)
