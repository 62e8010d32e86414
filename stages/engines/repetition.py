"""Tells a reply that has fallen into a loop from one that repeats itself for good reason."""

import re
from collections.abc import Callable

_EVERY = 8  # tokens between checks
_LONGEST_PERIOD = 512
_REPEATS = 5
# The tokens that an exact repetition must fill to be a loop.
_IN_PROSE = 128
_IN_ONE_LINE = 512  # empty cells in one row of a table, or a dotted leader
_IN_A_TABLE = 2048  # rows that are all alike

_CELL = re.compile(r"<[eflux]cel>|<t[dh][ >]|[|\t&]|,,|;;")
_ROW_END = re.compile(r"<nl>|</tr>|\n|\\\\")
_WORD = re.compile(r"[^\W\d_]")


def is_looping(tokens: list[int], decode: Callable[[list[int]], str]) -> bool:
    if len(tokens) < _IN_PROSE or len(tokens) % _EVERY:
        return False
    for period in range(1, min(_LONGEST_PERIOD, len(tokens) // _REPEATS) + 1):
        if tokens[-1] == tokens[-1 - period] and _repeats(tokens, period, _IN_PROSE):
            return _repeats(tokens, period, _allowance(decode(tokens[-2 * period :])))
    return False


def _repeats(tokens: list[int], period: int, span: int) -> bool:
    span = max(span, _REPEATS * period)
    return span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]


def _allowance(text: str) -> int:
    if _CELL.search(text) or not _WORD.search(text):
        return _IN_A_TABLE if _ROW_END.search(text) and text.strip() else _IN_ONE_LINE
    return _IN_PROSE
