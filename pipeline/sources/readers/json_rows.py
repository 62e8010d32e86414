"""JSON objects: one on each line, or in an array."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from pipeline.sources.options import InputOptions, ReadOptions
from pipeline.sources.readers.text import NOT_UTF8, is_utf8, line_rows, opened, too_long
from pipeline.sources.row import File, Row
from stages.core.errors import RowError

_SPACE = re.compile(r"\s*")
_CHUNK = 2**16
_LONGEST_WORD = 16  # an error this near the end of what was read may be a value that was cut in two


def read_json(file: File, reading: ReadOptions) -> Iterator[Row]:
    """The content decides, since .json files often hold lines, and .jsonl files sometimes an array."""
    options = reading.input
    with opened(file) as text:
        start = text.read(4096).lstrip()
    with opened(file) as text:
        if start.startswith("[") or re.match(r"\{[ \t]*\n", start):
            for number, item in enumerate(_Items(text, options.max_line_length), 1):
                yield _parsed(item, Row(file, f"{file.name}#row={number}"), options)
        else:
            for row, line in line_rows(file, text, options.max_line_length):
                yield row if row.error else _parsed(line, row, options)


def _parsed(text: str, row: Row, options: InputOptions) -> Row:
    try:
        columns = json.loads(text)
    except RecursionError:
        row.error = too_deep(row, options)
    except ValueError as error:
        row.error = RowError("bad_json", f"{row.place} is not JSON: {getattr(error, 'msg', error)}")
    else:
        if not isinstance(columns, dict):
            row.error = RowError("bad_json", f"{row.place} is not a JSON object")
        elif not is_utf8(text):
            row.error = RowError("bad_text", f"{row.place} {NOT_UTF8}")
        else:
            if isinstance(columns.get(name := options.id_column), float):  # keep 1e5 or 1.10 to the letter
                columns[name] = json.loads(text, parse_float=str, parse_constant=lambda _: None)[name]
            row.columns = columns
    return row


def too_deep(row: Row, options: InputOptions) -> RowError:
    return RowError("too_deep", f"{row.place} is nested over {options.max_nesting} levels deep (input.max_nesting)")


class _Items:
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
        self._at += 1
        while self._peek() != "]":
            yield self._item()
            if self._peek() == ",":
                self._at += 1
            elif self._peek() != "]":
                raise self._error("lacks a comma, or the array's end", self._at)
        self._at += 1
        if self._peek():
            raise self._error("follows the end of the array; each row must be an object", self._at)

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
