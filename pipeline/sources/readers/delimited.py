"""CSV and TSV. Every cell is text, to the letter, and an empty one is null."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import Any, TextIO

from pipeline.sources.options import InputOptions, ReadOptions
from pipeline.sources.readers.shared_images import with_shared_images
from pipeline.sources.readers.text import fault_in, lines_of, opened, too_long
from pipeline.sources.row import File, Row
from stages.core.errors import RowError

_DELIMITERS = ",\t;|"
_EXCEL_HINT = re.compile(r"sep=(.)\s*")
_QUOTED = re.compile(r'"[^"]*"')
_A_HEADER = re.compile(r"^[\w ]+[;\t|][\w ]+($|[;\t|])")
_ADDRESS = re.compile(r"://|\.(jpe?g|png|webp)$", re.IGNORECASE)


def read_csv(file: File, reading: ReadOptions) -> Iterator[Row]:
    return with_shared_images(lambda: _read(file, reading, usual=","), reading.input)


def read_tsv(file: File, reading: ReadOptions) -> Iterator[Row]:
    return with_shared_images(lambda: _read(file, reading, usual="\t"), reading.input)


def _read(file: File, reading: ReadOptions, usual: str) -> Iterator[Row]:
    options = reading.input
    csv.field_size_limit(max(csv.field_size_limit(), options.max_line_length))
    with opened(file) as text:
        header = options.header
        number = 0
        for line, cells in _records(text, options, usual):
            if header is None:
                header = header_in(cells, line)
                continue
            if [cell.strip().lstrip("\ufeff") for cell in cells] == header:  # files that were joined
                continue
            number += 1
            row = Row(file, f"{file.name}#row={number}")
            # A title has no delimiter, so it leaves the wrong one chosen, and the real header as one cell.
            if number == 1 and len(cells) == len(header) == 1 and _A_HEADER.search(cells[0]) and not options.delimiter:
                raise ValueError(
                    f"line {line} has several cells under a header of one: set input.skip_lines if a title stands "
                    "above the header, or else input.delimiter"
                )
            stray = any(cell.strip() and not name for name, cell in zip_longest(header[1:], cells[1:], fillvalue=""))
            lacks_image = any(name in options.image_columns(header) for name in header[len(cells) :])
            if fault := fault_in("".join(cells)):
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


def _records(text: TextIO, options: InputOptions, usual: str) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line that it starts on."""
    start = length = 0  # of the record that is being read

    def lines() -> Iterator[str]:
        nonlocal length
        for line in lines_of(text, options.max_line_length):
            length += len(line or "")
            if line is None or length > options.max_line_length + 1:
                raise ValueError(f"the row at line {start + 1} {too_long(options.max_line_length)}")
            yield line

    source, delimiter = lines(), options.delimiter
    for first in source:
        length = 0
        if hint := _EXCEL_HINT.fullmatch(first):
            delimiter = delimiter or hint[1]
        elif start >= options.skip_lines and first.strip(f'{_DELIMITERS} "\n'):
            break
        start += 1
    else:
        return
    if (fault := fault_in(first)) and not options.header:
        raise ValueError(f"it {fault}")
    delimiter = delimiter or _delimiter(first, usual)
    padded = f"{delimiter} " in _QUOTED.sub("", first) and not options.header
    quoting: Any = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    reader = csv.reader(
        chain([first], source), delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True
    )
    before = start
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


def _delimiter(header: str, usual: str) -> str:
    bare = _QUOTED.sub("", header)
    counts = {delimiter: bare.count(delimiter) for delimiter in _DELIMITERS}
    most, second = islice(sorted(counts, key=lambda d: (-counts[d], d != usual)), 2)
    if counts["\t"] and usual == "\t":
        return usual
    if counts[most] == counts[second] > 0:
        raise ValueError(f"its header has as many {most!r} as {second!r}; set input.delimiter")
    return most


def header_in(cells: list[str], line: int) -> list[str]:
    names = [cell.strip() for cell in cells]
    if any(map(_ADDRESS.search, names)):
        raise ValueError(f"line {line} holds an image's address, not a header; name the columns in input.header")
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise ValueError(f"the header on line {line} has the column {name} twice")
        seen.add(name)
    return names
