"""Finds what a file says of its colours, also where Pillow does not look."""

import io
import struct
from collections.abc import Iterator
from typing import IO

from PIL import Image

from stages.media.colours.srgb import CodePoints

_BMP_V5_HEADER_BYTES = 124
_BMP_FILE_HEADER_BYTES = 14


def code_points(image: Image.Image, stream: IO[bytes]) -> CodePoints | None:
    if image.format == "PNG":
        return _png_code_points(stream)
    if image.format in ("AVIF", "HEIF"):
        for kind, body in _primary_item_properties(stream):
            if kind == b"colr" and body.startswith(b"nclx"):
                return CodePoints(*struct.unpack_from(">HH", body, 4))
    return None


def icc_profile(image: Image.Image, stream: IO[bytes]) -> bytes | None:
    if image.format == "JPEG2000" and _read(stream, 4, 4) == b"jP  ":
        colour = _box(io.BytesIO(_box(stream, b"jp2h")), b"colr")
        return colour[3:] if colour[:1] in (b"\2", b"\3") else None
    if image.format == "BMP":
        header = _read(stream, _BMP_FILE_HEADER_BYTES, _BMP_V5_HEADER_BYTES)
        if int.from_bytes(header[:4], "little") == _BMP_V5_HEADER_BYTES and header[56:60] == b"DEBM":
            offset, size = struct.unpack_from("<II", header, 112)
            return _read(stream, _BMP_FILE_HEADER_BYTES + offset, size)
    return profile if isinstance(profile := image.info.get("icc_profile"), bytes) else None


def _png_code_points(stream: IO[bytes]) -> CodePoints | None:
    at = 8
    while len(chunk := _read(stream, at, 10)) == 10 and chunk[4:8] != b"IDAT":
        if chunk[4:8] == b"cICP":
            return CodePoints(*chunk[8:])
        at += 12 + int.from_bytes(chunk[:4])
    return None


def _primary_item_properties(stream: IO[bytes]) -> list[tuple[bytes, bytes]]:
    """The other items have colours of their own: beside an ordinary photo, a gain map's are HDR."""
    meta = io.BytesIO(_box(stream, b"meta")[4:])
    primary, groups = int.from_bytes(_box(meta, b"pitm")[4:]), io.BytesIO(_box(meta, b"iprp"))
    listed = io.BytesIO(_box(groups, b"ipco"))
    properties = {number: (kind, _read(listed, *span)) for number, (kind, span) in enumerate(_boxes(listed), 1)}
    if not (head := (links := io.BytesIO(_box(groups, b"ipma"))).read(8)):
        return []
    id_bytes, link_bytes = 4 if head[0] else 2, 2 if head[3] & 1 else 1
    while item := links.read(id_bytes):
        numbers = [int.from_bytes(links.read(link_bytes)) for _ in range(int.from_bytes(links.read(1)))]
        if int.from_bytes(item) == primary:
            essential = 1 << 8 * link_bytes - 1
            return [found for number in numbers if (found := properties.get(number & ~essential))]
    return []


def _box(stream: IO[bytes], wanted: bytes) -> bytes:
    return next((_read(stream, *span) for kind, span in _boxes(stream) if kind == wanted), b"")


def _boxes(stream: IO[bytes]) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Of an ISO base media or JP2 file: each one's type, and the start and the size of its body."""
    at, end = 0, stream.seek(0, io.SEEK_END)
    while at + 8 <= end:
        head = _read(stream, at, 16)
        size, skip = int.from_bytes(head[:4]) or end - at, 8
        if size == 1:
            size, skip = int.from_bytes(head[8:]), 16
        if size < skip:
            return
        yield head[4:8], (at + skip, min(size, end - at) - skip)
        at += size


def _read(stream: IO[bytes], start: int, size: int) -> bytes:
    stream.seek(start)
    return stream.read(size)
