"""Text files, line by line, and the plainest of them: a list of URLs."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TextIO

from pipeline.sources.options import ReadOptions
from pipeline.sources.row import File, Row
from stages.core.errors import RowError
from stages.core.units import MIB


@contextmanager
def opened(file: File) -> Iterator[TextIO]:
    """A byte that is not UTF-8 comes through as a surrogate, and so fails its own row alone."""
    with file.open() as stream:
        part = io.BufferedReader(_Span(stream, *file.span), MIB) if file.span else stream
        with io.TextIOWrapper(part, encoding="utf-8-sig", errors="surrogateescape") as text:
            yield text


def count_lines(file: File) -> int:
    """Of its span, as a reader counts them."""
    with opened(file) as text:
        return sum(chunk.count("\n") for chunk in iter(lambda: text.read(MIB), ""))


class _Span(io.RawIOBase):
    """The lines that start within these bytes."""

    def __init__(self, stream: IO[bytes], start: int, end: int) -> None:
        self._stream = stream
        end, start = self._next_line(end), self._next_line(start)
        self._left = end - start
        stream.seek(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), self._left))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)

    def _next_line(self, position: int) -> int:
        if not position:
            return 0
        self._stream.seek(position - 1)
        while chunk := self._stream.read(2**16):
            if (found := chunk.find(b"\n")) >= 0:
                return self._stream.tell() - len(chunk) + found + 1
        return self._stream.tell()


def lines_of(text: TextIO, limit: int) -> Iterator[str | None]:
    """None stands for a line over the limit, which is never held whole."""
    while line := text.readline(limit + 1):
        if line.endswith("\n") or len(line) <= limit:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(MIB)


def fault_in(text: str) -> str | None:
    """Why it cannot be used, as the end of a sentence."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return "is not UTF-8 text; save the file as UTF-8"
    return "holds a NUL character; remove it or, if this is UTF-16, save the file as UTF-8" if "\0" in text else None


def too_long(limit: int) -> str:
    return f"is over {limit:,} characters long (input.max_line_length)"


def line_rows(file: File, text: TextIO, limit: int) -> Iterator[tuple[Row, str]]:
    """A row for each line that is not blank, failed already if the line cannot be used."""
    for number, line in enumerate(lines_of(text, limit), file.lines_before + 1):
        row = Row(file, f"{file.name}#line={number}")
        if line is None:
            row.error = RowError("too_large", f"{row.place} {too_long(limit)}")
        elif not (line := line.strip().lstrip("\ufeff")):  # files that were joined keep their byte-order marks
            continue
        elif fault := fault_in(line):
            row.error = RowError("bad_text", f"{row.place} {fault}")
        yield row, line or ""


def read_urls(file: File, reading: ReadOptions) -> Iterator[Row]:
    with opened(file) as text:
        for row, line in line_rows(file, text, reading.input.max_line_length):
            if not line.startswith("#"):
                row.columns = {} if row.error else {"image": line}
                yield row
