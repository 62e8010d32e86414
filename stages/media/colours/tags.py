"""Finds what a file says of its colours, also where Pillow does not look."""

import io
import struct
from typing import IO

from PIL import Image

from stages.media.boxes import box_body, primary_item_properties, read_at
from stages.media.colours.srgb import CodePoints

_BMP_V5_HEADER_BYTES = 124
_BMP_FILE_HEADER_BYTES = 14


def code_points(image: Image.Image, stream: IO[bytes]) -> CodePoints | None:
    if image.format == "PNG":
        return _png_code_points(stream)
    if image.format in ("AVIF", "HEIF"):
        for kind, body in primary_item_properties(stream):
            if kind == b"colr" and body.startswith(b"nclx"):
                return CodePoints(*struct.unpack_from(">HH", body, 4))
    return None


def icc_profile(image: Image.Image, stream: IO[bytes]) -> bytes | None:
    if image.format == "JPEG2000" and read_at(stream, 4, 4) == b"jP  ":
        colour = box_body(io.BytesIO(box_body(stream, b"jp2h")), b"colr")
        return colour[3:] if colour[:1] in (b"\2", b"\3") else None
    if image.format == "BMP":
        header = read_at(stream, _BMP_FILE_HEADER_BYTES, _BMP_V5_HEADER_BYTES)
        if int.from_bytes(header[:4], "little") == _BMP_V5_HEADER_BYTES and header[56:60] == b"DEBM":
            offset, size = struct.unpack_from("<II", header, 112)
            return read_at(stream, _BMP_FILE_HEADER_BYTES + offset, size)
    return profile if isinstance(profile := image.info.get("icc_profile"), bytes) else None


def _png_code_points(stream: IO[bytes]) -> CodePoints | None:
    at = 8
    while len(chunk := read_at(stream, at, 10)) == 10 and chunk[4:8] != b"IDAT":
        if chunk[4:8] == b"cICP":
            return CodePoints(*chunk[8:])
        at += 12 + int.from_bytes(chunk[:4])
    return None
