"""`panscan score`, and the end of a run that has metrics."""

import json
from collections import Counter, defaultdict
from functools import partial
from itertools import chain

import numpy as np

from pipeline.evaluation.case import Case, references_in
from pipeline.evaluation.intervals import Score, resampled_sums
from pipeline.evaluation.metrics import METRICS, Floats, import_metric, metric_named
from pipeline.evaluation.options import EvaluationOptions
from pipeline.evaluation.scores import Counts, Group, Scores
from pipeline.store.lock import is_held
from pipeline.store.manifest import Manifest
from pipeline.store.output import ROW_SCORES, SCORES, Output, is_read_only
from pipeline.store.ownership import check_replaceable
from pipeline.store.snapshot import Snapshot, consistently
from pipeline.terminal import put
from stages.chat.cells import as_text
from stages.chat.choices import options_of
from stages.core.errors import UsageError, first_line
from stages.io.address import redact

_MOST_GROUPS = 1000
_PRINTED_GROUPS = 40


def check_can_score(output: Output, options: EvaluationOptions) -> None:
    """Raises before a run starts if its scoring would fail."""
    for name in set(options.metrics) - METRICS.keys():
        import_metric(name)
    if options.metrics:
        check_replaceable(output, SCORES, ROW_SCORES)


def score(output: Output, options: EvaluationOptions) -> Scores:
    return consistently([output], partial(_score, options=options))


def _score(output: Snapshot, options: EvaluationOptions) -> Scores:
    manifest = Manifest.require(output)
    whole_run = manifest.status == "finished"
    if not whole_run and not is_held(output.source) and Manifest.require(output.source).status != "finished":
        raise UsageError(
            f"the last run in {output} is {manifest.status}, so rows may be missing; run the job to its end"
        )
    check_replaceable(output.source, SCORES, ROW_SCORES)
    if not options.metrics:
        raise UsageError("evaluation.metrics is required, as in evaluation.reference=answer evaluation.metrics=anls")
    cases, unscored = _read_cases(output, options)
    members = {column: _members(cases, index, column) for index, column in enumerate(options.group_by)}
    tallies = {name: np.array(metric_named(name).tallies(cases), float) for name in options.metrics}
    if empty := [name for name, rows in tallies.items() if not rows.any()]:
        hint = "; a reference must be a letter, or the text of one of evaluation.options"
        raise UsageError(f"{empty[0]} could score no row" + (hint if empty[0] == "multiple_choice" else ""))

    def group(rows: list[int], no_reference: int) -> Group:
        own = {name: values[rows] for name, values in tallies.items()}
        unreadable = int(own["multiple_choice"][:, 2].sum()) if "multiple_choice" in own else 0
        counts = Counts(failed=sum(cases[row].failed for row in rows), unreadable=unreadable, no_reference=no_reference)
        return Group(metrics=_scores(own, options.seed), counts=counts)

    whole = group(list(range(len(cases))), unscored[None])
    scores = Scores(
        metrics=whole.metrics,
        counts=whole.counts,
        groups={
            column: {value: group(rows, unscored[column, value]) for value, rows in by_value.items()}
            for column, by_value in members.items()
        },
        evaluation=options,
        missed=_missed(whole.metrics, options.thresholds),
        notices=_notices(whole.metrics, cases),
    )
    if whole_run:
        _save(scores, output.source, manifest.run_id, cases, tallies)
    else:
        scores.notices.append("A job is still writing. These scores are of its rows so far, and were not saved.")
        scores.missed = ["No threshold counts as met before the job has ended."] if options.thresholds else []
    return scores


def _save(scores: Scores, output: Output, run_id: str, cases: list[Case], tallies: dict[str, Floats]) -> None:
    """A new run writes its id to run.json before it removes scores, so checking the id twice catches stale ones."""

    def current() -> bool:
        return Manifest.require(output).run_id == run_id

    try:
        if current():
            scores.save(output, cases, tallies)
            if current():
                return
            output.remove(SCORES)
            output.remove(ROW_SCORES)
        scores.notices.append("Another run has begun meanwhile, so these scores were not saved.")
    except OSError as error:
        if not is_read_only(error):
            raise UsageError(f"cannot write the scores to {output}: {redact(first_line(error))}") from None
        scores.notices.append(f"{output} cannot be written to, so these scores were not saved.")


def print_scores(scores: Scores) -> None:
    def lines(group: Group, indent: str) -> None:
        for name, value in group.metrics.items():
            put(f"{indent}{name}: {value.text()} over {value.n:,} row(s); {group.counts.text()}")

    lines(scores, "")
    for column, groups in scores.groups.items():
        for value, group in list(groups.items())[:_PRINTED_GROUPS]:
            put(f"{column} = {value or '(none)'}")
            lines(group, "  ")
        if len(groups) > _PRINTED_GROUPS:
            put(f"The other {len(groups) - _PRINTED_GROUPS:,} values of {column} are in scores.json.")
    for line in (*scores.notices, *scores.missed):
        put(line)


def _read_cases(output: Output, options: EvaluationOptions) -> tuple[list[Case], Counter[tuple[str, str] | None]]:
    """In the order of their ids, with the number of rows that have no reference, in all and in each group."""
    cases, unscored, seen = [], Counter[tuple[str, str] | None](), {"id": None}
    for row in chain(output.rows("data", ["id", "input", "response"]), output.rows("errors", ["id", "input"])):
        columns = json.loads(row["input"])
        seen.update(dict.fromkeys(columns))
        columns.setdefault("id", row["id"])
        groups = [as_text(columns.get(name)) for name in options.group_by]
        if not (references := references_in(columns.get(options.reference))):
            unscored.update([None, *zip(options.group_by, groups, strict=True)])
            continue
        try:
            choices = options_of(columns, options.options) if options.options else []
        except ValueError as error:
            raise UsageError(f"evaluation.options: in the row {row['id']}, {error}") from None
        cases.append(Case(row["id"], row.get("response", ""), references, choices, groups, "response" not in row))
    for name, key in options.columns().items():
        if name not in seen:
            raise UsageError(f"{key} names the column {name}, which no row has; they have: {', '.join(seen)[:500]}")
    if not cases:
        raise UsageError(f"evaluation.reference: no row has an answer in {options.reference}")
    return sorted(cases), unscored


def _members(cases: list[Case], index: int, column: str) -> dict[str, list[int]]:
    members = defaultdict(list)
    for row, case in enumerate(cases):
        members[case.groups[index]].append(row)
    if len(members) > _MOST_GROUPS:
        raise UsageError(f"evaluation.group_by: {column} has {len(members):,} values, over {_MOST_GROUPS:,}")
    return dict(sorted(members.items()))


def _scores(tallies: dict[str, Floats], seed: int) -> dict[str, Score]:
    return {
        name: Score.of(metric_named(name).value(sums), scored)
        for (name, rows), sums in zip(tallies.items(), resampled_sums(list(tallies.values()), seed), strict=True)
        if (scored := int(rows.any(1).sum()))
    }


def _missed(metrics: dict[str, Score], thresholds: dict[str, float]) -> list[str]:
    missed = []
    for name, threshold in thresholds.items():
        value, lower = round(metrics[name].value, 12), metric_named(name).lower_is_better
        if value > threshold if lower else value < threshold:
            missed.append(f"{name} is {value:.6g}, {'over' if lower else 'under'} its threshold of {threshold:g}.")
    return missed


def _notices(metrics: dict[str, Score], cases: list[Case]) -> list[str]:
    notices = [
        f"{name} could not score {len(cases) - value.n:,} row(s), which are left out of it."
        for name, value in metrics.items()
        if value.n < len(cases)
    ]
    if "vqa_accuracy" in metrics and (few := sum(len(case.references) < 4 for case in cases)):
        notices.append(f"{few:,} row(s) have under 4 references, so their vqa_accuracy cannot reach 1.")
    return notices
