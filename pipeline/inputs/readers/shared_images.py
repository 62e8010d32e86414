"""Benchmark tables that keep each image once: in the other rows, the cell is that row's `index`."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import lru_cache

from pipeline.inputs.options import InputOptions
from pipeline.inputs.row import Row
from stages.core.errors import RowError

_AN_INDEX = re.compile(r"\s*[\w-]{1,40}(\.0)?\s*")
_LONGEST_CHAIN = 8


def with_shared_images(read: Callable[[], Iterator[Row]], options: InputOptions) -> Iterator[Row]:
    """The row with the image may come later, so the first such cell makes a second pass copy the cells to disk."""
    cells: sqlite3.Connection | None = None
    named = tuple(options.image_columns([]) or ("image", "images"))
    with closing(sqlite3.connect("", check_same_thread=False)) as temporary:
        for row in read():
            for name in _layout(tuple(row.columns), named)[1]:
                if _AN_INDEX.fullmatch(cell := row.columns[name] or ""):
                    cells = cells or _copied(read(), named, temporary)
                    try:
                        row.columns[name] = _followed(cells, name, cell)
                    except RowError as error:
                        row.error = error
            yield row


@lru_cache(maxsize=64)
def _layout(names: tuple[str, ...], named: tuple[str, ...]) -> tuple[str, list[str]]:
    """The index column and the image columns, in any case."""
    index = next((name for name in names if name.lower() == "index"), "")
    return index, [name for name in names if index and name.lower() in map(str.lower, named)]


def _plain(index: str | None) -> str:
    return (index or "").strip().removesuffix(".0")  # as pandas writes the numbers of a column with gaps


def _copied(rows: Iterator[Row], named: tuple[str, ...], cells: sqlite3.Connection) -> sqlite3.Connection:
    cells.execute("create table cells (row, name, cell)")
    layouts = ((row.columns, *_layout(tuple(row.columns), named)) for row in rows)
    found = ((_plain(row[index]), name, row[name]) for row, index, names in layouts for name in names)
    cells.executemany("insert into cells values (?, ?, ?)", found)
    cells.execute("create index by_row on cells (row, name)")
    return cells


def _followed(cells: sqlite3.Connection, name: str, cell: str) -> str:
    """A cell that is no row's index stays, since it may be the name of a file."""
    for _ in range(_LONGEST_CHAIN):
        found = cells.execute(
            "select distinct cell from cells where row = ? and name = ? limit 2", (_plain(cell), name)
        )
        if len(others := [other for (other,) in found]) > 1:
            raise RowError("bad_image_cell", f"the image is that of the index {cell}, which several rows have")
        if not others or not others[0]:
            break
        if not _AN_INDEX.fullmatch(cell := others[0]):
            break
    return cell
