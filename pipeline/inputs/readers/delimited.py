"""CSV and TSV. Every cell is text, to the letter, and an empty one is null."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any

from pipeline.inputs.header import LOOK_AHEAD, Head, Line, header_in
from pipeline.inputs.options import InputOptions, ReadOptions
from pipeline.inputs.readers.shared_images import with_shared_images
from pipeline.inputs.readers.text import encoding_note, fault_in, lines_of, opened, too_long
from pipeline.inputs.row import File, Row
from stages.core.errors import RowError
from stages.core.units import MIB

_DELIMITERS = ",\t;|"
_FENCE = "```"  # around a table that was copied from Markdown
_EXCEL_HINT = re.compile(r"sep=(.)\s*")
_QUOTED = re.compile(r'"[^"]*"')
_A_HEADER = re.compile(r"^[\w ]+[;\t|][\w ]+($|[;\t|])")


def read_csv(file: File, reading: ReadOptions) -> Iterator[Row]:
    return with_shared_images(lambda: _read(file, reading, usual=","), reading.input)


def read_tsv(file: File, reading: ReadOptions) -> Iterator[Row]:
    return with_shared_images(lambda: _read(file, reading, usual="\t"), reading.input)


def _read(file: File, reading: ReadOptions, usual: str) -> Iterator[Row]:
    options = reading.input
    csv.field_size_limit(max(csv.field_size_limit(), options.max_line_length + MIB))
    with opened(file, options.encoding) as text:
        source = lines_of(text, options.max_line_length)
        first, head, delimiter = _look_ahead(source, reading, usual)
        if not head.lines:
            return
        before = head.lines[head.start].number - 1
        if (fault := fault_in(first[before] or "", text.encoding)) and not options.header:
            raise ValueError(f"it {fault}")
        delimiter = delimiter or _delimiter(first[before] or "", usual)
        notices = encoding_note(file, text) + head.note(file.name)
        header = options.header
        number = 0
        for line, cells in _records(chain(first[before:], source), before, delimiter, options):
            if header is None:
                header = header_in(cells, line)
                continue
            if [cell.strip().lstrip("\ufeff") for cell in cells] == header:  # files that were joined
                continue
            if cells == [_FENCE] and head.lines[0].cells[0].startswith(_FENCE):
                continue
            number += 1
            row = Row(file, f"{file.name}#row={number}", notices=notices)
            # A title has no delimiter, so it leaves the wrong one chosen, and the real header as one cell.
            if number == 1 and len(cells) == len(header) == 1 and _A_HEADER.search(cells[0]) and not options.delimiter:
                raise ValueError(
                    f"line {line} has several cells under a header of one: set input.skip_lines if a title stands "
                    "above the header, or else input.delimiter"
                )
            stray = any(cell.strip() and not name for name, cell in zip_longest(header[1:], cells[1:], fillvalue=""))
            lacks_image = any(name in options.image_columns(header) for name in header[len(cells) :])
            if fault := fault_in("".join(cells), text.encoding):
                row.error = RowError("bad_text", f"line {line} of {file.name} {fault}")
            elif stray or lacks_image:
                misfit = f"has {len(cells)} cell(s), and the header names {sum(map(bool, header))}"
                if stray and number == 1:
                    raise ValueError(
                        f"line {line} {misfit}: set input.skip_lines if a title stands above the header, "
                        "or put quotes around a cell that holds the delimiter"
                    )
                row.error = RowError("bad_row", f"line {line} of {file.name} {misfit}")
            else:
                row.columns = {name: cell or None for name, cell in zip_longest(header, cells) if name}
            yield row


def _look_ahead(
    source: Iterator[str | None], reading: ReadOptions, usual: str
) -> tuple[list[str | None], Head, str | None]:
    """The lines that it took, their cells, and the delimiter if one is stated. A title may have any other."""
    options, taken, length = reading.input, list[str | None](), 0

    def take() -> Iterator[str]:
        nonlocal length
        for line in source:
            taken.append(line)
            if line is None and not lines:
                raise ValueError(f"the row at line {len(taken)} {too_long(options.max_line_length)}")
            yield line or ""
            length += len(line or "") if lines or len(taken) > options.skip_lines else 0
            if line is None or length > MIB:
                return

    lines: list[Line] = []
    rest, delimiter = take(), options.delimiter
    for line in rest:
        if not lines and (hint := _EXCEL_HINT.fullmatch(line)):
            delimiter = delimiter or hint[1]
        elif (number := len(taken)) > options.skip_lines and line.strip(f'{_DELIMITERS} "\n'):
            own = delimiter or _by_count(line, usual)[0][0]
            cells = next(csv.reader(chain([line], rest), delimiter=own, quoting=_quoting(options)))
            lines.append(Line(number, cells))
            if len(lines) == LOOK_AHEAD or (len(lines) > 4 and lines[-5].names_media):  # the rows have begun
                break
    return taken, Head(lines, reading), delimiter


def _records(
    source: Iterator[str | None], before: int, delimiter: str, options: InputOptions
) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line that it starts on."""
    start, length = before, 0  # of the record that is being read

    def lines() -> Iterator[str]:
        nonlocal length
        for line in source:
            length += len(line or "")
            if line is None or length > options.max_line_length + 1:
                raise ValueError(f"the row at line {start + 1} {too_long(options.max_line_length)}")
            yield line

    first = next(rest := lines())
    padded = f"{delimiter} " in _QUOTED.sub("", first) and not options.header
    reader = csv.reader(
        chain([first], rest), delimiter=delimiter, quoting=_quoting(options), skipinitialspace=padded, strict=True
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start + 1, cells
            start, length = before + reader.line_num, 0
    except csv.Error as error:
        raise ValueError(
            f"the row at line {start + 1} has a quote that is not closed or not doubled ({error}); "
            "if quotes are plain text in this file, set input.quotes=false"
        ) from None


def _quoting(options: InputOptions) -> Any:
    return csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE


def _delimiter(header: str, usual: str) -> str:
    (most, count), (second, fewer), *_ = _by_count(header, usual)
    if count == fewer > 0 and not most == usual == "\t":
        raise ValueError(f"its header has as many {most!r} as {second!r}; set input.delimiter")
    return most


def _by_count(line: str, usual: str) -> list[tuple[str, int]]:
    """The likeliest delimiter comes first. In a TSV, one tab is enough."""
    bare = _QUOTED.sub("", line)
    counts = [(delimiter, bare.count(delimiter)) for delimiter in _DELIMITERS]
    return sorted(counts, key=lambda one: (not (one[1] and one[0] == usual == "\t"), -one[1], one[0] != usual))
