"""The metrics by name.

Each gives every row a few tallies, and makes a value of their sums over any set of rows. So a group, a resample and a
comparison need no second look at the text, and a corpus-wide metric is never averaged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation import text
from pipeline.evaluation.case import Case
from pipeline.evaluation.choice import chosen
from pipeline.evaluation.cider import cider
from pipeline.evaluation.mmmu import mmmu
from pipeline.evaluation.vqa import vqa_accuracy

Floats = NDArray[np.float64]


def _ratio(sums: Floats) -> Floats:
    return np.divide(sums[:, 0], sums[:, 1], out=np.full(len(sums), np.nan), where=sums[:, 1] > 0)


@dataclass(frozen=True)
class Metric:
    tallies: Callable[[list[Case]], Sequence[Sequence[float]]]  # all zero for a row that it cannot score
    value: Callable[[Floats], Floats] = _ratio  # [sets, tallies] to [sets]
    row_value: Callable[[Floats], Floats] = _ratio
    lower_is_better: bool = False
    by_field: bool = False  # where the reference is an object
    needs_corpus: bool = False  # a row's tallies depend on the other rows


def _mean_of(score: Callable[[str, list[str]], float]) -> Metric:
    return Metric(lambda cases: [(score(case.reply, case.references), 1) for case in cases], by_field=True)


def _error_rate(units: Callable[[str], Sequence[str]]) -> Metric:
    return Metric(
        lambda cases: [text.edits(c.reply, c.references, units) for c in cases], lower_is_better=True, by_field=True
    )


def _choice_tallies(case: Case) -> tuple[float, float, float]:
    """Right, scored, and unreadable."""
    if not (right := {chosen(reference, case.options) for reference in case.references} - {None}):
        return 0, 0, 0
    given = chosen(case.reply, case.options)
    return given in right, 1, given is None and not case.failed


def _bleu_tallies(cases: list[Case]) -> list[list[float]]:
    from sacrebleu import BLEU

    bleu = BLEU(effective_order=True)
    scores = (bleu.sentence_score(case.reply, case.references) for case in cases)
    return [[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in scores]


def _bleu(sums: Floats, one_row: bool = False) -> Floats:
    from sacrebleu import BLEU

    return np.array(
        [
            BLEU.compute_bleu(row[2:6], row[6:], row[0], row[1], "exp", effective_order=one_row).score
            for row in sums.round().astype(int).tolist()
        ]
    )


METRICS = {
    "exact_match": _mean_of(text.exact_match),
    "contains": _mean_of(text.contains),
    "vqa_accuracy": _mean_of(vqa_accuracy),
    "anls": _mean_of(text.anls),
    "relaxed_accuracy": _mean_of(text.relaxed_accuracy),
    "multiple_choice": Metric(lambda cases: list(map(_choice_tallies, cases))),
    "mmmu": Metric(lambda cases: [(score, 1) for score in mmmu(cases)], needs_corpus=True),
    "cer": _error_rate(str.strip),
    "wer": _error_rate(str.split),
    "bleu": Metric(_bleu_tallies, _bleu, lambda tallies: _bleu(tallies, one_row=True)),
    "cider": Metric(lambda cases: [(score, 1) for score in cider(cases)], needs_corpus=True),
}


_A_MEAN = Metric(lambda _: ())


def metric_named(name: str) -> Metric:
    """How its tallies make a value. A field's is named as `anls/total`. Any that is not built in is a mean."""
    return METRICS.get(name.partition("/")[0], _A_MEAN)
