"""Reads the boxes of AVIF, HEIC and JPEG 2000 files, for what Pillow leaves out."""

import io
import struct
from collections.abc import Iterator
from typing import IO

from PIL import Image

from stages.core.record import Box


def clean_aperture(image: Image.Image, stream: IO[bytes]) -> Box | None:
    """The part of an AVIF that is shown. A HEIC's decoder cuts it out by itself."""
    if image.format != "AVIF" or not (body := dict(primary_item_properties(stream)).get(b"clap")):
        return None
    width, height, across, down = (above / below for above, below in struct.iter_unpack(">iI", body))
    left, top = round((image.width - width) / 2 + across), round((image.height - height) / 2 + down)
    return max(left, 0), max(top, 0), min(left + round(width), image.width), min(top + round(height), image.height)


def primary_item_properties(stream: IO[bytes]) -> list[tuple[bytes, bytes]]:
    """The other items have colours of their own: beside an ordinary photo, a gain map's are HDR."""
    meta = io.BytesIO(box_body(stream, b"meta")[4:])
    primary, groups = int.from_bytes(box_body(meta, b"pitm")[4:]), io.BytesIO(box_body(meta, b"iprp"))
    listed = io.BytesIO(box_body(groups, b"ipco"))
    properties = {number: (kind, read_at(listed, *span)) for number, (kind, span) in enumerate(_boxes(listed), 1)}
    if not (head := (links := io.BytesIO(box_body(groups, b"ipma"))).read(8)):
        return []
    id_bytes, link_bytes = 4 if head[0] else 2, 2 if head[3] & 1 else 1
    while item := links.read(id_bytes):
        numbers = [int.from_bytes(links.read(link_bytes)) for _ in range(int.from_bytes(links.read(1)))]
        if int.from_bytes(item) == primary:
            essential = 1 << 8 * link_bytes - 1
            return [found for number in numbers if (found := properties.get(number & ~essential))]
    return []


def box_body(stream: IO[bytes], wanted: bytes) -> bytes:
    return next((read_at(stream, *span) for kind, span in _boxes(stream) if kind == wanted), b"")


def _boxes(stream: IO[bytes]) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Of an ISO base media or JP2 file: each one's type, and the start and the size of its body."""
    at, end = 0, stream.seek(0, io.SEEK_END)
    while at + 8 <= end:
        head = read_at(stream, at, 16)
        size, skip = int.from_bytes(head[:4]) or end - at, 8
        if size == 1:
            size, skip = int.from_bytes(head[8:]), 16
        if size < skip:
            return
        yield head[4:8], (at + skip, min(size, end - at) - skip)
        at += size


def read_at(stream: IO[bytes], start: int, size: int) -> bytes:
    stream.seek(start)
    return stream.read(size)
