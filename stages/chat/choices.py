"""The options of a multiple-choice question, which go by the letters A, B, C and on."""

from string import ascii_uppercase as LETTERS
from typing import Any

from stages.chat.cells import as_text, structured


def options_in(cell: Any) -> list[str]:
    """From a list, or its text. Empty places at the end are no options."""
    cell = structured(cell)
    if not isinstance(cell, list | None):
        raise ValueError("the options must be a list")
    options = list(map(as_text, cell or []))
    while options and not options[-1]:
        options.pop()
    if len(options) > len(LETTERS):
        raise ValueError(f"there are over {len(LETTERS)} options")
    return options


def options_of(columns: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    """From one column that holds a list, or from a column for each."""
    return options_in(columns.get(names[0]) if len(names) == 1 else [columns.get(name) for name in names])


def lettered(options: list[str]) -> list[str]:
    return [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
