"""An Excel workbook's sheets, as streams of the values that their cells show."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO, Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries

from stages.core.errors import first_line
from stages.core.units import MIB

_ZEROS = re.compile("00+")
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")


@dataclass(frozen=True)
class SheetRow:
    number: int
    values: list[Any]  # a merged cell's is in its first column, in each of its rows
    across: dict[int, Any]  # the values of its other columns, by index
    unsaved: str  # the coordinate of a formula that has no saved value
    errors: tuple[int, ...]  # the indexes of cells such as #N/A


class Workbook:
    def __init__(self, saved: Any, typed: Any) -> None:
        """Two readers: of the cells' saved values, and of what was typed in them."""
        self._saved, self._typed = saved, typed
        self.names: list[str] = [sheet.title for sheet in saved.wb.worksheets]

    def is_visible(self, name: str) -> bool:
        return self._saved.wb[name].sheet_state == "visible"

    def rows(self, name: str, with_merged: bool = True) -> Iterator[SheetRow]:
        """Those that have a value of their own."""
        waiting = sorted(self._merged(name) if with_merged else [], key=lambda bounds: -bounds[1])
        merged: list[tuple[int, int, int, Any]] = []  # first and last column, last row, value
        both = zip(_cells_of(self._saved.wb[name]), _cells_of(self._typed.wb[name]), strict=True)
        for number, (cells, typed) in enumerate(both, 1):
            values, across = list(map(_value, cells)), dict[int, Any]()
            unsaved = next(filter(None, map(_unsaved, values, typed)), "")
            merged = [one for one in merged if one[2] >= number]
            while waiting and waiting[-1][1] <= number:
                left, _, right, bottom = waiting.pop()
                if left <= len(values):
                    merged.append((left - 1, right - 1, bottom, values[left - 1]))
            if not unsaved and all(value is None or not str(value).strip() for value in values):
                continue
            for left, right, _, value in merged:
                values += [None] * (left + 1 - len(values))
                values[left] = value
                across |= dict.fromkeys(range(left + 1, right + 1), value)
            errors = tuple(at for at, cell in enumerate(cells) if cell.data_type == "e")
            yield SheetRow(number, values, across, unsaved, errors)

    def _merged(self, name: str) -> set[tuple[Any, ...]]:
        """They are listed after the rows, and openpyxl gives them only for a sheet that it holds in memory."""
        part = next(link.target for sheet, link in self._saved.parser.find_sheets() if sheet.name == name)
        found, text = set[bytes](), b""
        with self._saved.archive.open(part) as stream:
            while chunk := stream.read(MIB):
                if b"mergeCell" in (text := text[-256:] + chunk):
                    found.update(_MERGED.findall(text))
        return {range_boundaries(one.decode()) for one in found}


@contextmanager
def workbook(stream: IO[bytes]) -> Iterator[Workbook]:
    try:
        saved, typed = (ExcelReader(stream, read_only=True, data_only=flag) for flag in (True, False))
        with closing(saved.archive), closing(typed.archive):
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which we do not read
                saved.read()
                typed.read()
            yield Workbook(saved, typed)
    except (LookupError, SyntaxError, TypeError) as error:  # a part is missing, or its XML is damaged
        raise ValueError(f"the workbook is damaged ({first_line(error)})") from None


def _cells_of(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some writers record too small a range, which would cut rows off
    return sheet.iter_rows()


def _unsaved(value: Any, typed: Any) -> str:
    if value is None and typed.data_type == "f" and '""' not in str(typed.value):
        return typed.coordinate
    return ""


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if type(value) is float and value.is_integer() and abs(value) < 1e15:  # some writers store 7 as 7.0
        value = int(value)
    if type(value) is int and _ZEROS.fullmatch(cell.number_format or ""):  # as it is shown: 007
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, str):  # a CR is stored as this escape, which openpyxl leaves in
        return value.replace("_x000D_\n", "\n") or None
    return value
