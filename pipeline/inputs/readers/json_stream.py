"""Takes a JSON text apart as it streams by, without holding more than one value of it."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from pipeline.inputs.readers.text import too_long

_SPACE = re.compile(r"\s*")
_CHUNK = 2**16
_LONGEST_WORD = 16  # an error this near the end of what was read may be a value that was cut in two


class Items:
    """The text of each item of an array, or of each object in a run of indented ones, as jq prints them."""

    def __init__(self, text: TextIO, limit: int) -> None:
        self._text = text
        self._limit = limit
        self._buffer = ""
        self._at = 0
        self._lines_passed = 0

    def __iter__(self) -> Iterator[str]:
        if self._peek() != "[":
            while self._peek():
                yield self._item()
            return
        yield from self._array()
        if self._peek():
            raise self._error("follows the end of the array; each row must be an object", self._at)

    def by_key(self) -> Iterator[tuple[str, str]]:
        """For one object: the items of each of its arrays, with the array's key."""
        for _ in self._separated("}", "object"):
            key = self._item()
            if self._peek() != ":":
                raise self._error("lacks a colon", self._at)
            self._at += 1
            if self._peek() == "[":
                name = json.loads(key)
                yield from ((name, item) for item in self._array())
            else:
                self._item()
        if self._peek():
            raise self._error("follows the end of the object", self._at)

    def _array(self) -> Iterator[str]:
        return (self._item() for _ in self._separated("]", "array"))

    def _separated(self, end: str, kind: str) -> Iterator[None]:
        """Stops at the start of each member of the array or object that opens here."""
        self._peek()
        self._at += 1
        while self._peek() != end:
            yield
            if self._peek() == ",":
                self._at += 1
            elif self._peek() != end:
                raise self._error(f"lacks a comma, or the {kind}'s end", self._at)
        self._at += 1

    def _peek(self) -> str:
        while True:
            space: Any = _SPACE.match(self._buffer, self._at)
            self._at = space.end()
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _item(self) -> str:
        while True:
            try:
                _, end = json.JSONDecoder().raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._error("is nested too deeply (input.max_nesting)", self._at) from None
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_WORD
                if len(self._buffer) - self._at > self._limit and cut:
                    raise self._error(f"starts an item that {too_long(self._limit)}", self._at) from None
                if not (cut and self._read_more()):
                    raise self._error(f"is not JSON: {error.msg}", error.pos) from None
            else:
                if end - self._at > self._limit:
                    raise self._error(f"starts an item that {too_long(self._limit)}", self._at)
                if end < len(self._buffer) - _LONGEST_WORD or not self._read_more():
                    item, self._at = self._buffer[self._at : end], end
                    return item

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if more := self._text.read(max(_CHUNK, min(held, self._limit + 1 - held))):
            self._lines_passed += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _error(self, problem: str, position: int) -> ValueError:
        line = self._lines_passed + self._buffer.count("\n", 0, position) + 1
        return ValueError(f"line {line} {problem}")
