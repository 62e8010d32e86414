"""A sheet of an Excel workbook, under a row of headers."""

import zipfile
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import IO

from pipeline.inputs.header import LOOK_AHEAD, Head, Line, header_in
from pipeline.inputs.options import InputOptions, ReadOptions
from pipeline.inputs.readers.sheets import SheetRow, Workbook, workbook
from pipeline.inputs.row import File, Row
from stages.chat.cells import folded
from stages.core.errors import RowError, UsageError

_PICTURES = "The workbook has pictures on its sheets, which are not read. An image cell must hold a path or a URL."


def read_excel(file: File, reading: ReadOptions) -> Iterator[Row]:
    options, wanted = reading.input, set(map(folded, reading.wanted_columns))
    with file.open() as stream:
        has_pictures = _look_inside(stream, options)
        with workbook(stream) as book:
            sheet, notices = _sheet_of(book, file, reading)
            lines = (line for line in book.rows(sheet) if line.number > options.skip_lines)
            if not (first := list(islice(lines, LOOK_AHEAD))):
                return
            head = Head(list(map(_as_line, first)), reading)
            notices += head.note(file.name) + (_PICTURES,) * has_pictures
            names = head.lines[head.start]
            header = options.header or header_in(names.cells, names.number)
            body = chain(first[0 if options.header else head.start + 1 :], lines)
            for number, line in enumerate((line for line in body if not _repeats(line, header)), 1):
                row = Row(file, f"{file.name}#row={number}", notices=notices)
                pairs = list(zip_longest(header, line.values))
                row.columns = {name: line.across.get(at, value) for at, (name, value) in enumerate(pairs) if name}
                if any(value is not None and not name for name, value in pairs[1:]):
                    if number == 1:
                        raise ValueError(
                            f"line {line.number} has cells under no header: name their column, or set "
                            "input.skip_lines if a title stands above the header"
                        )
                    row.error = RowError("bad_row", f"line {line.number} of {file.name} has a cell under no header")
                elif line.unsaved:
                    cause = "is a formula with no saved value; open and save the workbook"
                    row.error = RowError("bad_row", f"the cell {line.unsaved} of {file.name} {cause}")
                elif failed := [pairs[at] for at in line.errors if folded(pairs[at][0] or "") in wanted]:
                    name, error = failed[0]
                    row.error = RowError(
                        "bad_row", f"line {line.number} of {file.name} has the error {error} as {name}"
                    )
                elif has_pictures and options.images is None and not _names_an_image(row, options):
                    row.error = RowError("unused_media", f"{_PICTURES} Set input.images='[]' for text alone")
                yield row


def _as_line(row: SheetRow) -> Line:
    return Line(row.number, ["" if value is None else str(value) for value in row.values])


def _repeats(row: SheetRow, header: list[str]) -> bool:
    return all(str(value or "").strip() == name for name, value in zip_longest(header, row.values, fillvalue=""))


def _sheet_of(book: Workbook, file: File, reading: ReadOptions) -> tuple[str, tuple[str, ...]]:
    """The one that holds the rows, and a note on the others."""
    if (asked := reading.input.sheet) in book.names:
        return asked, ()
    starts = {name: list(islice(book.rows(name, with_merged=False), LOOK_AHEAD)) for name in book.names}
    heads = {name: Head(list(map(_as_line, rows)), reading) for name, rows in starts.items() if rows}
    shown = list(filter(book.is_visible, heads))
    tables = [name for name in shown if heads[name].has_known_columns]
    tables = tables or [name for name in shown if heads[name].is_grid] or shown or list(heads) or book.names[:1]
    if asked or len(tables) != 1:
        cause = f"has no sheet {asked}" if asked else "has several sheets that could hold the rows"
        raise UsageError(f"{file.name} {cause}; set input.sheet to one of: {', '.join(heads if asked else tables)}")
    others = ", ".join(name for name in heads if name not in tables)
    note = f"The rows of {file.name} are those of its sheet {tables[0]}. Not read: {others} (input.sheet)."
    return tables[0], (note,) * bool(others)


def _names_an_image(row: Row, options: InputOptions) -> bool:
    columns = {name.lower(): value for name, value in row.columns.items()}
    return any(columns[name] for name in options.image_columns(columns))


def _look_inside(stream: IO[bytes], options: InputOptions) -> bool:
    """Whether it holds pictures. openpyxl streams the rows, but holds all of the workbook's distinct texts."""
    parts = zipfile.ZipFile(stream).infolist()
    if any(part.file_size > options.max_line_length for part in parts if "sharedStrings" in part.filename):
        raise ValueError(f"it has over {options.max_line_length:,} bytes of text (input.max_line_length); save as CSV")
    return any(part.filename.startswith("xl/media/") for part in parts)
