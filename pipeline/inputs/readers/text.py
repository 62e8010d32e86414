"""Text files, decoded and line by line."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TextIO

import chardet

from pipeline.inputs.row import File, Row
from stages.core.errors import RowError
from stages.core.units import MIB

_SAMPLE = 2**18  # bytes
# Unicode, and the code pages in which Windows saves text.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5"),
)


@contextmanager
def opened(file: File, encoding: str | None) -> Iterator[TextIO]:
    """A byte that the encoding lacks comes through as a surrogate, and so fails its own row alone."""
    with file.open() as stream:
        # The inner reader gathers short reads, so that the sample is the same each time.
        raw: Any = _Span(stream, *file.span) if file.span else io.BufferedReader(stream)
        part = io.BufferedReader(raw, _SAMPLE)
        start = part.peek(_SAMPLE)
        found = (
            file.encoding
            or encoding
            or chardet.detect(start, max_bytes=_SAMPLE, include_encodings=_ENCODINGS)["encoding"]
        )
        name = codecs.lookup("utf-8" if found in (None, "ascii") else str(found)).name  # other letters may come later
        if start.startswith(mark := "\ufeff".encode(name, "ignore")):
            part.read(len(mark))
        with io.TextIOWrapper(part, encoding=name, errors="surrogateescape") as text:
            yield text


def encoding_note(file: File, text: TextIO) -> tuple[str, ...]:
    if text.encoding.startswith("utf-8"):
        return ()
    return (f"{file.name} is read as {text.encoding}. If its letters come out wrong, set input.encoding.",)


def count_lines(file: File) -> int:
    """Of its span, as a reader counts them."""
    with opened(file, file.encoding) as text:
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


def fault_in(text: str, encoding: str) -> str | None:
    """Why it cannot be used, as the end of a sentence."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return f"is not {encoding.removesuffix('-sig')} text; set input.encoding, or save the file as UTF-8"
    return "holds a NUL character; remove it or, if this is UTF-16, set input.encoding" if "\0" in text else None


def too_long(limit: int) -> str:
    return f"is over {limit:,} characters long (input.max_line_length)"


def line_rows(file: File, text: TextIO, limit: int) -> Iterator[tuple[Row, str]]:
    """A row for each line that is not blank, failed already if the line cannot be used."""
    notices = encoding_note(file, text)
    for number, line in enumerate(lines_of(text, limit), file.lines_before + 1):
        row = Row(file, f"{file.name}#line={number}", notices=notices)
        if line is None:
            row.error = RowError("too_large", f"{row.place} {too_long(limit)}")
        elif not (line := line.strip().lstrip("\ufeff")):  # files that were joined keep their byte-order marks
            continue
        elif fault := fault_in(line, text.encoding):
            row.error = RowError("bad_text", f"{row.place} {fault}")
        yield row, line or ""
