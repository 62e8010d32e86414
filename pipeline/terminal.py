"""Prints text that came from users and models, which must not steer the terminal."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TextIO

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_kept_streams: list[TextIO] = []


def progress_stream() -> TextIO:
    return _kept_streams[-1] if _kept_streams else sys.stderr


@contextmanager
def chatter_to(log: Path) -> Iterator[None]:
    """Sends all but `say` to a file. Ray's native code writes straight to descriptor 2, so that is moved too."""
    with ExitStack() as stack:
        file = stack.enter_context(log.open("a", buffering=1, encoding="utf-8", errors="backslashreplace"))
        real = stack.enter_context(os.fdopen(os.dup(2), "w", encoding="utf-8", errors="backslashreplace"))
        _kept_streams.append(real if sys.stderr is sys.__stderr__ else sys.stderr)
        stack.callback(_kept_streams.pop)
        os.dup2(file.fileno(), 2)
        stack.callback(os.dup2, real.fileno(), 2)
        # Libraries keep the stream that they first see, so it must be one that outlives the file.
        stack.enter_context(redirect_stdout(sys.__stderr__))
        stack.enter_context(redirect_stderr(sys.__stderr__))
        yield


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def visible(prompt: str) -> str:
    """The prompt with its white space shown, and a bar where it ends."""
    return prompt.translate({ord(" "): "·", ord("\t"): "→", ord("\n"): "↵\n"}) + "▌"


def say(text: str) -> None:
    """Progress, on standard error."""
    print(printable(text), file=progress_stream(), flush=True)


def put_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def put(text: str = "") -> None:
    """A result, on standard output."""
    print(printable(text))
