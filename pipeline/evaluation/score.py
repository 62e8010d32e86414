"""`panscan score`, and the end of a run that has metrics."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import IO

from pipeline.evaluation.case import Case
from pipeline.evaluation.cases import Cases
from pipeline.evaluation.intervals import Bags, Score, score_of
from pipeline.evaluation.metrics import Floats, metric_named
from pipeline.evaluation.options import EvaluationOptions
from pipeline.evaluation.scores import Counts, Group, Scores, write_row_scores
from pipeline.evaluation.tallying import Tallier
from pipeline.evaluation.user_metric import UserMetric
from pipeline.store.lock import holder_of
from pipeline.store.manifest import Manifest
from pipeline.store.output import ROW_SCORES, SCORES, Output, is_read_only
from pipeline.store.ownership import check_replaceable
from pipeline.store.reading import consistently
from pipeline.store.several import Several, missing_parts
from pipeline.store.snapshot import Snapshot
from pipeline.terminal import put
from stages.core.errors import UsageError, first_line
from stages.io.address import redact

_MOST_GROUPS = 1000
_PRINTED_GROUPS = 40


def check_can_score(output: Output, options: EvaluationOptions, steps: list[str]) -> None:
    """Raises before a run starts if its scoring would fail."""
    for name in options.metrics:
        if options.is_users(name, steps):
            UserMetric(name, bool(options.reference))
    if options.metrics:
        check_replaceable(output, SCORES, ROW_SCORES)


def score(output: Output, options: EvaluationOptions) -> Scores:
    with tempfile.TemporaryFile() as rows:
        return consistently([output], partial(_score, options=options, rows=rows))


class _Sums:
    """Of all rows, or of one group."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.bags = defaultdict[str, Bags](Bags)

    def add(self, rows: list[int], cases: list[Case], tallies: dict[str, Floats], unreadable: list[bool]) -> None:
        self.counts.update(rows=len(rows), failed=sum(cases[row].failed for row in rows))
        self.counts.update(unreadable=sum(unreadable[row] for row in rows))
        self.counts.update(few_references=sum(len(cases[row].references) < 4 for row in rows))
        for name, values in tallies.items():
            self.bags[name].add(values[rows])

    def group(self, run: "_Sums", no_reference: int, seed: int) -> Group:
        metrics = {
            name: score_of(metric_named(name), bags, run.bags[name], seed)
            for name, bags in self.bags.items()
            if bags.scored
        }
        counts = Counts(failed=self.counts["failed"], unreadable=self.counts["unreadable"], no_reference=no_reference)
        return Group(metrics=metrics, counts=counts)


def _score(output: Snapshot, options: EvaluationOptions, rows: IO[bytes]) -> Scores:
    manifest = Manifest.require(output)
    whole_run = manifest.status == "finished"
    outputs = output.source.outputs if isinstance(output.source, Several) else [output.source]
    if not whole_run and not any(map(holder_of, outputs)) and Manifest.require(output.source).status != "finished":
        raise UsageError(
            f"the last run in {output} is {manifest.status}, so rows may be missing; run the job to its end"
        )
    check_replaceable(output.source, SCORES, ROW_SCORES)
    if not options.metrics:
        raise UsageError("evaluation.metrics is required, as in evaluation.reference=answer evaluation.metrics=anls")
    cases, tally, total = Cases(output, options), Tallier(options, manifest.steps), _Sums()
    groups = {column: defaultdict[str, _Sums](_Sums) for column in options.group_by}

    def chunks() -> Iterator[tuple[list[Case], dict[str, Floats]]]:
        for chunk in cases:
            tallies, unreadable = tally(chunk)
            total.add(list(range(len(chunk))), chunk, tallies, unreadable)
            for index, (column, by_value) in enumerate(groups.items()):
                for value, members in _members(chunk, index, column, by_value).items():
                    by_value[value].add(members, chunk, tallies, unreadable)
            yield chunk, tallies

    rows.seek(0)
    rows.truncate()
    write_row_scores(rows, chunks())
    if empty := [name for name in options.metrics if not total.bags[name].scored]:
        hints = ["no row has any of evaluation.options"] * (empty[0] == "multiple_choice")
        raise UsageError("; ".join([f"{empty[0]} could score no row", *hints, *tally.notices(empty[0])]))
    whole = total.group(total, cases.unscored[None], options.seed)
    scores = Scores(
        metrics=whole.metrics,
        counts=whole.counts,
        groups={
            column: {
                value: by_value[value].group(total, cases.unscored[column, value], options.seed)
                for value in sorted(by_value)
            }
            for column, by_value in groups.items()
        },
        evaluation=options,
        missed=_missed(whole.metrics, options.thresholds),
        notices=_notices(options, total, tally, cases.skipped),
        of_runs=manifest.run_id if isinstance(output.source, Several) else None,
    )
    if missing_parts(output.source):
        scores.notices.append("These scores are of the parts that are here, and were not saved.")
        scores.missed = ["No threshold counts as met before all parts are here."] if options.thresholds else []
    elif isinstance(output.source, Several) and not output.source.is_folder:
        scores.notices.append("These scores were not saved. To keep them, name the folder that holds the outputs.")
    elif whole_run:
        _save(scores, output.source, manifest.run_id, rows)
    else:
        scores.notices.append("A job is still writing. These scores are of its rows so far, and were not saved.")
        scores.missed = ["No threshold counts as met before the job has ended."] if options.thresholds else []
    return scores


def _save(scores: Scores, output: Output, run_id: str, rows: IO[bytes]) -> None:
    """A new run writes its id to run.json before it removes scores, so checking the id twice catches stale ones."""

    def current() -> bool:
        return Manifest.require(output).run_id == run_id

    try:
        if current():
            scores.save(output, rows)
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


def _members(cases: list[Case], index: int, column: str, known: dict[str, _Sums]) -> dict[str, list[int]]:
    members = defaultdict(list)
    for row, case in enumerate(cases):
        members[case.groups[index]].append(row)
    if (count := len(members.keys() | known.keys())) > _MOST_GROUPS:
        raise UsageError(f"evaluation.group_by: {column} has {count:,} values or more, over {_MOST_GROUPS:,}")
    return members


def _missed(metrics: dict[str, Score], thresholds: dict[str, float]) -> list[str]:
    missed = []
    for name, threshold in thresholds.items():
        value, lower = round(metrics[name].value, 12), metric_named(name).lower_is_better
        if value > threshold if lower else value < threshold:
            missed.append(f"{name} is {value:.6g}, {'over' if lower else 'under'} its threshold of {threshold:g}.")
    return missed


def _notices(options: EvaluationOptions, total: _Sums, tally: Tallier, skipped: int) -> list[str]:
    notices = [f"{skipped:,} row(s) that the scored step skipped are left out."] if skipped else []
    for name in options.metrics:
        left_out = total.counts["rows"] - total.bags[name].scored
        notices += [f"{name} could not score {left_out:,} row(s), which are left out of it."] if left_out else []
        notices += tally.notices(name)
    if "vqa_accuracy" in options.metrics and (few := total.counts["few_references"]):
        notices.append(f"{few:,} row(s) have under 4 references, so their vqa_accuracy cannot reach 1.")
    return notices
