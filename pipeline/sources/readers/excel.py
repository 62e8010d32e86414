"""A sheet of an Excel workbook, under a row of headers."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, zip_longest
from typing import IO, Any

import openpyxl

from pipeline.sources.options import InputOptions, ReadOptions
from pipeline.sources.readers.delimited import header_in
from pipeline.sources.row import File, Row
from stages.core.errors import RowError, UsageError, first_line

_PICTURES = "The workbook has pictures on its sheets, which are not read. An image cell must hold a path or a URL."
_ZEROS = re.compile("00+")


def read_excel(file: File, reading: ReadOptions) -> Iterator[Row]:
    options = reading.input
    with file.open() as stream:
        has_pictures, header, number = _look_inside(stream, options), options.header, 0
        for line, cells in islice(enumerate(_lines(stream, file, options), 1), options.skip_lines, None):
            values = [_value(cell) for cell, _ in cells]
            unsaved = [cell for value, (_, cell) in zip(values, cells, strict=True) if _is_unsaved(value, cell)]
            if not unsaved and all(value is None or not str(value).strip() for value in values):
                continue
            if header is None:
                header = header_in(["" if value is None else str(value) for value in values], line)
                continue
            number += 1
            row = Row(file, f"{file.name}#row={number}", notices=(_PICTURES,) * has_pictures)
            pairs = list(zip_longest(header, values))
            row.columns = {name: value for name, value in pairs if name}
            if any(value is not None and not name for name, value in pairs[1:]):
                if number == 1:
                    raise ValueError(f"line {line} has cells under no header: set input.skip_lines to pass a title")
                row.error = RowError("bad_row", f"line {line} of {file.name} has a cell under no header")
            elif unsaved:
                cause = "is a formula with no saved value; open and save the workbook"
                row.error = RowError("bad_row", f"the cell {unsaved[0].coordinate} of {file.name} {cause}")
            elif has_pictures and options.images is None and not _names_an_image(row, options):
                row.error = RowError("unused_media", f"{_PICTURES} Set input.images='[]' for text alone")
            yield row


def _names_an_image(row: Row, options: InputOptions) -> bool:
    columns = {name.lower(): value for name, value in row.columns.items()}
    return any(columns[name] for name in options.image_columns(columns))


def _look_inside(stream: IO[bytes], options: InputOptions) -> bool:
    """Whether it holds pictures. openpyxl streams the rows, but holds all of the workbook's distinct texts."""
    parts = zipfile.ZipFile(stream).infolist()
    if any(part.file_size > options.max_line_length for part in parts if "sharedStrings" in part.filename):
        raise ValueError(f"it has over {options.max_line_length:,} bytes of text (input.max_line_length); save as CSV")
    return any(part.filename.startswith("xl/media/") for part in parts)


def _lines(stream: IO[bytes], file: File, options: InputOptions) -> Iterator[list[tuple[Any, Any]]]:
    """Each cell with its saved value, and as it was typed."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which we do not read
            saved, typed = (openpyxl.load_workbook(stream, True, data_only=flag) for flag in (True, False))
        with closing(saved), closing(typed):
            name = _sheet_of(saved, file, options.sheet)
            for cells, formulas in zip(_rows_of(saved[name]), _rows_of(typed[name]), strict=True):
                yield list(zip(cells, formulas, strict=True))
    except (LookupError, SyntaxError, TypeError) as error:  # a part is missing, or its XML is damaged
        raise ValueError(f"the workbook is damaged ({first_line(error)})") from None


def _rows_of(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some writers record too small a range, which would cut rows off
    return sheet.iter_rows()


def _sheet_of(book: Any, file: File, asked: str | None) -> str:
    shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    filled = [sheet.title for sheet in shown if any(cell.value is not None for row in _rows_of(sheet) for cell in row)]
    if asked not in book.sheetnames and (asked or len(filled) > 1):
        raise UsageError(f"set input.sheet to one of the sheets of {file.name}: {', '.join(filled)}")
    return asked or (filled or book.sheetnames)[0]


def _is_unsaved(value: Any, typed: Any) -> bool:
    return value is None and typed.data_type == "f" and '""' not in str(typed.value)


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if type(value) is int and _ZEROS.fullmatch(cell.number_format or ""):  # as it is shown: 007
        return str(value).zfill(len(cell.number_format))
    return None if value == "" else value
