"""Reads a judge's reply as a number, and never guesses."""

import math
import re
from typing import Any

from pipeline.results.evaluation.metrics.fields import object_in
from pipeline.results.evaluation.metrics.text import folded, without_full_stop
from stages.chat.cells import as_text

_WORDS = dict.fromkeys(("yes", "true", "correct", "right", "pass"), 1.0)
_WORDS |= dict.fromkeys(("no", "false", "incorrect", "wrong", "fail"), 0.0)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


def verdict_in(reply: str, fields: list[str], values: dict[str, float]) -> float | None:
    """`fields` leads to it in a structured reply, and `values` has the config's own words."""
    value: Any = object_in(reply) if fields else reply
    for name in fields:
        value = value.get(name) if isinstance(value, dict) else None
    text = folded(without_full_stop(as_text(value)).strip("*\"' \n"))
    if (known := (_WORDS | {folded(word): number for word, number in values.items()}).get(text)) is not None:
        return known
    return number if _NUMBER.fullmatch(text) and math.isfinite(number := float(text)) else None
