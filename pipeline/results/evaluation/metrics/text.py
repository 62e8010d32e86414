"""The metrics that compare one reply with each of its references, and take the best."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence

from rapidfuzz.distance import Levenshtein

_TOLERANCE = 0.05 + 1e-12  # or 1.05 would be too far from 1
_FULL_STOPS = (".", "\N{IDEOGRAPHIC FULL STOP}", "\N{FULLWIDTH FULL STOP}", "\N{DEVANAGARI DANDA}")


def without_full_stop(text: str) -> str:
    text = text.strip()
    return (text[:-1].rstrip() if text.endswith(_FULL_STOPS) else text) or text


def folded(text: str) -> str:
    """Without case, extra white space or a last full stop."""
    return without_full_stop(" ".join(unicodedata.normalize("NFC", text).casefold().split()))


def exact_match(reply: str, references: list[str]) -> float:
    return folded(reply) in map(folded, references)


def contains(reply: str, references: list[str]) -> float:
    reply = folded(reply)
    return any(_stands_in(reply, reference) for reference in set(map(folded, references)))


def _stands_in(text: str, part: str) -> bool:
    """Not as a piece of a longer word or number. Scripts with no spaces have no case, and match anywhere."""

    def joined(inner: str, outer: str) -> bool:
        both_lettered = all(char.isdigit() or char.islower() for char in (inner, outer[:1]))
        return both_lettered or (inner.isdigit() and bool(re.match(r"[.,]\d", outer)))

    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        end = start + len(part)
        if not joined(part[0], text[max(0, start - 2) : start][::-1]) and not joined(part[-1], text[end : end + 2]):
            return True
    return False


def anls(reply: str, references: list[str]) -> float:
    cleaned = " ".join(reply.lower().split())
    best = max(
        1 - Levenshtein.distance(cleaned, " ".join(reference.lower().split())) / max(len(reply), len(reference))
        for reference in references
    )
    return best if best >= 0.5 else 0


def relaxed_accuracy(reply: str, references: list[str]) -> float:
    given = _number(reply)
    return any(
        abs(given - wanted) <= _TOLERANCE * abs(wanted)
        if given is not None and (wanted := _number(reference)) is not None
        else without_full_stop(reply).lower() == without_full_stop(reference).lower()
        for reference in references
    )


def _number(text: str) -> float | None:
    text = without_full_stop(text)
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def edits(reply: str, references: list[str], units: Callable[[str], Sequence[str]]) -> tuple[int, int]:
    """The distance to the nearest reference, and that one's length."""
    given = units(reply)
    pairs = [(Levenshtein.distance(given, wanted), len(wanted)) for wanted in map(units, references)]
    return min(pairs, key=lambda pair: pair[0] / pair[1])
