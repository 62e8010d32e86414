"""The two failures that are not bugs, and helpers for their messages."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """The config, the input or the model cannot be used. The message names the cause and the fix."""


class RowError(Exception):
    """One row cannot have a result. The job goes on."""

    retry_after = 0.0  # seconds, if a server asked for a pause

    def __init__(self, kind: str, message: str, retryable: bool = False) -> None:
        super().__init__(kind, message, retryable)
        self.kind = kind
        self.message = message
        self.retryable = retryable

    def __str__(self) -> str:
        return self.message


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A hint for the end of a message, or nothing if no known name is close."""
    return "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(name, list(known), 1, cutoff))


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
