"""Packs records into blocks. Nearby rows that share an image go in one block, so they hit the same caches."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from stages.core.record import Record
from stages.core.units import MIB

_WINDOW_ROWS = 1024
_WINDOW_BYTES = 32 * MIB
_BLOCK_BYTES = 16 * MIB
_STRETCH = 4  # how many times its usual rows a block may take, to keep a group whole


def grouped(records: Iterable[Record], block_rows: int) -> Iterator[list[Record]]:
    for window in _runs(([record] for record in records), _WINDOW_ROWS, _WINDOW_BYTES):
        yield from _runs(_groups(window, block_rows), block_rows, _BLOCK_BYTES)


def _groups(window: list[Record], block_rows: int) -> Iterable[list[Record]]:
    images = [list(dict.fromkeys((p.address or p.data, p.page) for p in record.media)) for record in window]
    uses = Counter(image for row in images for image in row)
    groups: dict[Hashable, list[Record]] = {}
    for index, (record, row) in enumerate(zip(window, images, strict=True)):
        # An image that very many rows have, such as a worked example, will reach every actor whatever we do.
        shared = [image for image in row if uses[image] <= _STRETCH * block_rows]
        groups.setdefault(max(shared, key=uses.__getitem__) if shared else index, []).append(record)
    return groups.values()


def _runs(groups: Iterable[list[Record]], rows: int, size: int) -> Iterator[list[Record]]:
    """Joins whole groups until they have so many rows or bytes."""
    run: list[Record] = []
    used = 0
    for group in groups:
        run += group
        used += sum(map(_size, group))
        if len(run) >= rows or used >= size:
            yield run
            run, used = [], 0
    if run:
        yield run


def _size(record: Record) -> int:
    text = sum(len(message.text) for message in record.messages)
    return text + len(record.input) + sum(len(picture.data or b"") for picture in record.media)
