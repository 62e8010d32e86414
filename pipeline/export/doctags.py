"""Makes what a model read before it was cut off into whole DocTags, since docling-core drops an unclosed element."""

import re

_LONGEST_PERIOD = 4096  # characters
_REPEATS = 5
_TAG = re.compile(r"<(/?)(\w+)>(?=(<loc_)?)")
_CONTAINERS = ("doctag", "unordered_list", "ordered_list")
_CELLS = ("fcel", "ecel", "ched", "rhed", "srow", "lcel", "ucel", "xcel", "nl")
_CUT_TAG = re.compile(r"<[/\w]*\Z")


def without_loop(text: str) -> str:
    """With one turn of the pattern that it ends in."""
    for period in range(1, min(_LONGEST_PERIOD, len(text) // _REPEATS) + 1):
        if text.endswith(text[-period:] * _REPEATS):
            end = len(text) - period
            while end and text[end - 1] == text[end - 1 + period]:
                end -= 1
            return text[: end + period]
    return text


def closed(text: str) -> str:
    text, unclosed = _CUT_TAG.sub("", text), list[str]()
    for closes, name, has_place in _TAG.findall(text):
        if closes and name in unclosed:
            del unclosed[len(unclosed) - 1 - unclosed[::-1].index(name) :]
        elif not closes and (name in _CONTAINERS or (has_place and name not in _CELLS and not name.startswith("loc_"))):
            unclosed.append(name)
    row_end = "<nl>" if unclosed[-1:] == ["otsl"] and not text.endswith("<nl>") else ""
    return text + row_end + "".join(f"</{name}>" for name in reversed(unclosed))
