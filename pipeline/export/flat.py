"""The flat table as JSONL, CSV or parquet."""

import csv
import io
import re
from typing import Any

from pipeline.export.destination import Destination
from pipeline.export.table import Table, as_text, fitted
from pipeline.store.output import Output
from pipeline.store.row_groups import write_rows

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def export_jsonl(output: Output, destination: Destination) -> str:
    return f"{destination.write_lines(_table(output, destination)):,} row(s)"


def export_csv(output: Output, destination: Destination) -> str:
    rows = _table(output, destination)
    names, count = rows.schema().names, 0
    # Without the byte-order mark, Excel reads UTF-8 as its local code page.
    with destination.file() as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(map(_spreadsheet_cell, names))
        for row in rows:
            writer.writerow(_spreadsheet_cell(row.get(name)) for name in names)
            count += 1
    return f"{count:,} row(s)"


def export_parquet(output: Output, destination: Destination) -> str:
    rows = _table(output, destination, typed=True)
    schema = rows.schema()
    with destination.file() as stream:
        return f"{write_rows(stream, fitted(rows, schema), schema):,} row(s)"


def _table(output: Output, destination: Destination, typed: bool = False) -> Table:
    destination.check_free()
    destination.notes = (table := Table(output, typed)).notes
    return table


def _spreadsheet_cell(value: Any) -> str | None:
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return as_text(value)
