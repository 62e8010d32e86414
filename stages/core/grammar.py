"""What a structured reply may be, as a grammar for llguidance."""

import json
from collections.abc import Sequence
from typing import Any

# With free white space, a small model can fill its whole reply with line breaks.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_of(schema: dict[str, Any] | None, choices: Sequence[str]) -> str | None:
    if schema is not None:
        body = "%json " + json.dumps(schema | {"x-guidance": _SPACING})
    elif choices:
        body = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    else:
        return None
    return f'start: " "? body\nbody: {body}\n'  # many templates leave the space after `Assistant:` to the model


def check_grammar(grammar: str) -> None:
    from llguidance import LLMatcher

    _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    if problems:
        raise ValueError(f"cannot be enforced: {problems[0].splitlines()[0][:300]}")
