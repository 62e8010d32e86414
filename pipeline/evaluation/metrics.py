"""The metrics by name.

Each gives every row a few tallies, and makes a value of their sums over any set of rows. So a group, a resample and a
comparison need no second look at the text, and a corpus-wide metric is never averaged.
"""

import math
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation import text
from pipeline.evaluation.case import Case
from pipeline.evaluation.choice import chosen
from pipeline.evaluation.cider import cider
from pipeline.evaluation.mmmu import mmmu
from pipeline.evaluation.vqa import vqa_accuracy
from stages.core.errors import UsageError, first_line

Floats = NDArray[np.float64]
_UNSCORED = (0, 0)


def _ratio(sums: Floats) -> Floats:
    return np.divide(sums[:, 0], sums[:, 1], out=np.full(len(sums), np.nan), where=sums[:, 1] > 0)


@dataclass(frozen=True)
class Metric:
    tallies: Callable[[list[Case]], Sequence[Sequence[float]]]  # all zero for a row that it cannot score
    value: Callable[[Floats], Floats] = _ratio  # [sets, tallies] to [sets]
    row_value: Callable[[Floats], Floats] = _ratio
    lower_is_better: bool = False


def _mean_of(score: Callable[[str, list[str]], float]) -> Metric:
    return Metric(lambda cases: [(score(case.reply, case.references), 1) for case in cases])


def _error_rate(units: Callable[[str], Sequence[str]]) -> Metric:
    return Metric(lambda cases: [text.edits(c.reply, c.references, units) for c in cases], lower_is_better=True)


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
    "mmmu": Metric(lambda cases: [(score, 1) for score in mmmu(cases)]),
    "cer": _error_rate(str.strip),
    "wer": _error_rate(str.split),
    "bleu": Metric(_bleu_tallies, _bleu, lambda tallies: _bleu(tallies, one_row=True)),
    "cider": Metric(lambda cases: [(score, 1) for score in cider(cases)]),
}


def metric_named(name: str) -> Metric:
    """A user's function is imported only when it is needed."""
    return METRICS.get(name) or Metric(lambda cases: _users_tallies(name, cases))


def import_metric(path: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # importing runs the user's code
        raise UsageError(f"evaluation.metrics: cannot import {path}: {first_line(error)}") from None


def _users_tallies(path: str, cases: list[Case]) -> list[tuple[float, float]]:
    function, tallies = import_metric(path), list[tuple[float, float]]()
    for case in cases:
        try:
            score = function(case.reply, list(case.references))
            tallies.append(_UNSCORED if score is None else (float(score), 1))
            if not math.isfinite(tallies[-1][0]):
                raise ValueError(f"it gave {score}")
        except Exception as error:  # the user's code can fail in any way
            raise UsageError(f"evaluation.metrics: {path} fails on the row {case.id}: {first_line(error)}") from None
    return tallies
