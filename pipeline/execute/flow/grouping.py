"""Packs rows into blocks. Nearby rows that share an image go in one block, so they hit the same caches."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from pipeline.execute.row import ActiveRow
from stages.core.units import MIB

_WINDOW_ROWS = 1024
_WINDOW_BYTES = 32 * MIB
_BLOCK_BYTES = 16 * MIB
_STRETCH = 4  # how many times its usual rows a block may take, to keep a group whole


def grouped(rows: Iterable[ActiveRow], sizes: Iterator[int]) -> Iterator[list[ActiveRow]]:
    """`sizes` gives the rows in a block, for each window of rows."""
    for window, block_rows in zip(_runs(([row] for row in rows), _WINDOW_ROWS, _WINDOW_BYTES), sizes, strict=False):
        yield from _runs(_groups(window, block_rows), block_rows, _BLOCK_BYTES)


def _groups(window: list[ActiveRow], block_rows: int) -> Iterable[list[ActiveRow]]:
    images = [list(dict.fromkeys((p.address or p.data, p.page) for p in row.media)) for row in window]
    uses = Counter(image for own in images for image in own)
    groups: dict[Hashable, list[ActiveRow]] = {}
    for index, (row, own) in enumerate(zip(window, images, strict=True)):
        # An image that very many rows have, such as a worked example, will reach every actor whatever we do.
        shared = [image for image in own if uses[image] <= _STRETCH * block_rows]
        groups.setdefault(max(shared, key=uses.__getitem__) if shared else index, []).append(row)
    return groups.values()


def _runs(groups: Iterable[list[ActiveRow]], rows: int, size: int) -> Iterator[list[ActiveRow]]:
    """Joins whole groups until they have so many rows or bytes."""
    run: list[ActiveRow] = []
    used = 0
    for group in groups:
        run += group
        used += sum(map(_size, group))
        if len(run) >= rows or used >= size:
            yield run
            run, used = [], 0
    if run:
        yield run


def _size(row: ActiveRow) -> int:
    return row.size + sum(len(message.text) for record in row.records.values() for message in record.messages)
