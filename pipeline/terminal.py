"""Prints text that came from users and models, which must not steer the terminal."""

import re
import sys

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str) -> None:
    """Progress, on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def put(text: str = "") -> None:
    """A result, on standard output."""
    print(printable(text))
