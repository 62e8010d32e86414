"""One JSON object on each line."""

import io
import json
from collections.abc import Iterator

from pipeline.sources.options import InputOptions
from pipeline.sources.row import File, Row
from stages.errors import RowError


def read_jsonl(file: File, options: InputOptions) -> Iterator[Row]:
    # A byte that is not UTF-8 comes through as a surrogate, and later fails its own row alone.
    with io.TextIOWrapper(file.open(), encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield _parse(line, Row(file, f"{file.name}#line={number}"), options.id_column)


def _parse(line: str, row: Row, id_column: str | None) -> Row:
    try:
        columns = json.loads(line)
    except (ValueError, RecursionError) as error:
        row.error = RowError("bad_json", f"{row.place} is not JSON: {getattr(error, 'msg', error)}")
        return row
    if not isinstance(columns, dict):
        row.error = RowError("bad_json", f"{row.place} is not a JSON object")
        return row
    if isinstance(columns.get(id_column), float):  # keep an id such as 1e5 or 1.10 to the letter
        columns[id_column] = json.loads(line, parse_float=str)[id_column]
    row.columns = columns
    return row
