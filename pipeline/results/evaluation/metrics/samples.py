"""The metrics over a row's several replies: the majority's answer, and pass@k."""

import math
import re
from collections import Counter

from pipeline.results.evaluation.metrics.case import Case
from pipeline.results.evaluation.metrics.choice import chosen
from pipeline.results.evaluation.metrics.text import folded
from stages.core.errors import UsageError

MAJORITY = "majority_vote"
PASS_AT = re.compile(r"pass@([1-9]\d{0,3})")


def majority(case: Case, by_option: bool) -> str:
    """The first of the replies that give the commonest answer. One that gives none has no vote."""
    samples = case.samples or [case.reply]
    votes = [chosen(text, case.options) if by_option else folded(text) for text in samples]
    commonest = Counter(filter(None, votes)).most_common(1)
    return samples[votes.index(commonest[0][0])] if commonest else case.reply


def pass_at(k: int, right: int, case: Case) -> float:
    """The chance that k of its replies, drawn without replacement, hold a right one."""
    if case.failed:
        return 0
    if (count := len(case.samples) or 1) < k:
        raise UsageError(
            f"evaluation.metrics: pass@{k} needs generation.n of {k}, and {case.id} has {count} reply(ies)"
        )
    return 1 - math.comb(count - right, k) / math.comb(count, k)
