"""Scores a structured reply field by field, against a reference that is an object."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pipeline.results.evaluation.metrics.case import Case, flaw_in
from pipeline.results.evaluation.metrics.text import without_full_stop
from stages.chat.cells import as_text, structured
from stages.chat.expressions import fields_in

_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


def object_in(reply: str) -> dict[str, Any] | None:
    reply = without_full_stop(reply)
    value = fields_in(match[1] if (match := _FENCED.fullmatch(reply)) else reply)
    return value if isinstance(value, dict) else None


def expected_in(cell: Any, reply: str) -> dict[str, Any] | None:
    """Beside a plain reply, `{"answer": …}` is a record that holds the reference."""
    with suppress(ValueError):
        if isinstance(value := structured(cell), dict) and value and (flaw_in(value) or object_in(reply)):
            return value
    return None


def by_field(case: Case) -> dict[str, Case]:
    """A case for each of the reference's fields. One that the reply lacks counts as null."""
    given = dict(_leaves(reply)) if (reply := object_in(case.reply)) is not None else None
    return {
        name: case._replace(reply="" if given is None else given.get(name, "null"), references=[text])
        for name, text in _leaves(case.expected or {})
    }


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """A list of plain values is one field."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(item, f"{path}.{name}" if path else str(name))
    else:
        yield path, as_text(value).strip() or "null"
