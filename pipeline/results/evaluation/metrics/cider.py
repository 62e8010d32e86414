"""CIDEr-D (Vedantam et al., 2015), as COCO's captions are scored."""

import math
import re
from collections import Counter
from statistics import fmean

from pipeline.results.evaluation.metrics.case import Case

_ORDERS = range(1, 5)
_SIGMA = 6  # of the penalty on a difference in length
_WORD = re.compile(r"\w+(?:-\w+|(?<=\d)[.,:]\d+)*|'\w+")

_Vector = dict[tuple[str, ...], float]


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def cider(cases: list[Case]) -> list[float]:
    """Each row's score. An n-gram weighs less the more rows of the whole corpus have it in a reference."""
    rows_with = Counter(
        gram
        for case in cases
        for gram in {g for text in case.references for n in _ORDERS for g in _grams(words(text), n)}
    )

    def vectors(tokens: list[str]) -> list[_Vector]:
        return [
            {gram: count * math.log(len(cases) / (rows_with[gram] or 1)) for gram, count in _grams(tokens, n).items()}
            for n in _ORDERS
        ]

    def score(reply: list[str], references: list[list[str]]) -> float:
        ours = vectors(reply)
        return 10 * fmean(
            fmean(map(_clipped_cosine, ours, vectors(reference)))
            * math.exp(-((len(reply) - len(reference)) ** 2) / (2 * _SIGMA**2))
            for reference in references
        )

    return [score(words(case.reply), list(map(words, case.references))) for case in cases]


def _grams(tokens: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(tokens[start:] for start in range(order)), strict=False))


def _clipped_cosine(reply: _Vector, reference: _Vector) -> float:
    shared = sum(min(reply[gram], reference[gram]) * reference[gram] for gram in reply if gram in reference)
    return shared / (math.hypot(*reply.values()) * math.hypot(*reference.values())) if shared else 0
