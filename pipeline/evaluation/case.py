"""A row as the metrics see it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from stages.chat.cells import as_text, structured


class Case(NamedTuple):
    id: str
    reply: str  # empty if the row failed
    references: list[str]
    options: list[str]
    groups: list[str]
    failed: bool
    samples: Sequence[str] = ()  # under `generation.n`
    expected: dict[str, Any] | None = None  # a reference that is an object
    row: dict[str, Any] | None = None  # its columns, with each step's reply
    steps: dict[str, dict[str, Any]] | None = None  # what each made of it


def references_in(cell: Any) -> list[str]:
    """The references in a text, a number, a list of those, or a list of `{answer}` records. Blanks are dropped."""
    with suppress(ValueError):
        spelled = structured(cell)
        items = spelled if isinstance(spelled, list) else [spelled]
        if all(not isinstance(item, dict) or "answer" in item for item in items):  # other JSON is itself the answer
            texts = (as_text(item["answer"] if isinstance(item, dict) else item) for item in items)
            return [text for text in texts if text.strip()]
    return [as_text(cell)]
