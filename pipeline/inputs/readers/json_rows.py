"""JSON objects: one on each line, or in an array."""

import json
import re
from collections.abc import Iterator

from pipeline.inputs.options import InputOptions, ReadOptions
from pipeline.inputs.readers.coco import is_coco, read_coco
from pipeline.inputs.readers.json_stream import Items
from pipeline.inputs.readers.text import encoding_note, fault_in, line_rows, opened
from pipeline.inputs.row import File, Row
from stages.core.errors import RowError

_COMMENTS = ("#", "//", "```")


def read_json(file: File, reading: ReadOptions) -> Iterator[Row]:
    options = reading.input
    layout = "lines" if file.span else _layout(file, options)
    if layout == "coco":
        yield from read_coco(file, options)
        return
    with opened(file, options.encoding) as text:
        if layout == "items":
            for number, item in enumerate(Items(text, options.max_line_length), 1):
                row = Row(file, f"{file.name}#row={number}", notices=encoding_note(file, text))
                if fault := fault_in(item, text.encoding):
                    row.error = RowError("bad_text", f"{row.place} {fault}")
                yield row if row.error else _parsed(item, row, options)
        else:
            comments: tuple[str, ...] = ()
            for row, line in line_rows(file, text, options.max_line_length):
                if line.startswith(_COMMENTS):
                    comments = (f"The lines of {file.name} that start with #, // or ``` are not rows.",)
                    continue
                row.notices += comments
                yield row if row.error else _parsed(line, row, options)


def holds_lines(file: File, options: InputOptions) -> bool:
    return _layout(file, options) == "lines"


def _layout(file: File, options: InputOptions) -> str:
    """The content decides, since .json files often hold lines, and .jsonl files sometimes an array."""
    with opened(file, options.encoding) as text:
        start = text.read(4096).lstrip()
    if is_coco(file, start, options):
        return "coco"
    return "items" if start.startswith("[") or re.match(r"\{[ \t]*\n", start) else "lines"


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
        else:
            if isinstance(columns.get(name := options.id_column), float):  # keep 1e5 or 1.10 to the letter
                columns[name] = json.loads(text, parse_float=str, parse_constant=lambda _: None)[name]
            row.columns = columns
    return row


def too_deep(row: Row, options: InputOptions) -> RowError:
    return RowError("too_deep", f"{row.place} is nested over {options.max_nesting} levels deep (input.max_nesting)")
