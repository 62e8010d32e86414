"""Finds the markers around a checkpoint's reasoning, in its tokenizer and its chat template."""

import re
from typing import Any

_FIELDS = ("reasoning_content", "reasoning", "thinking")
_WORD = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
# A form of opening marker, and its closing one.
_PAIRS = [
    (rf"([<\[◁])({_WORD})([>\]▷])", r"\1/\2\3"),
    (r"<\|(\w+)>thought", r"<\1|>"),
    (rf"<\|(?:START|begin_of)_({_WORD})\|>", None),
]


def find_markers(tokenizer: Any, template: str) -> tuple[str, str] | None:
    """The opening and the closing one. Those that the tokenizer declares come first."""
    declared = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for field in filter(None, map(declared.get, _FIELDS)):
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return field["open"].strip(), field["close"].strip()
    known = " ".join([template, *(token.content for token in tokenizer.added_tokens_decoder.values())])
    for opening, closing in _PAIRS:
        for match in re.finditer(opening, known, re.IGNORECASE):
            end = match.expand(closing) if closing else match[0].replace("START", "END").replace("begin", "end")
            if end in known:
                return match[0], end
    return None


def reasoning_keys(template: str) -> list[str]:
    """The keys of a turn under which the template looks for its reasoning."""
    return [name for name in _FIELDS if re.search(rf"""[.'"]{name}\b""", template)] or [_FIELDS[0]]
