"""Image files that Pillow cannot write, and the decode stage for one file."""

import hashlib
import struct
import zlib

import numpy as np

from stages.core.apply import apply
from stages.core.meter import Meter
from stages.core.record import Media, Record
from stages.media.decode import Decode, DecodeOptions


def decode(data, meter=None, **options):
    """The pixels as an array, or the failure."""
    record = Record("row", images=[Media(data=data, sha256=hashlib.sha256(data).hexdigest())])
    apply([Decode(DecodeOptions(**options), meter)], record, Meter())
    if record.failure:
        return record.failure
    (image,) = record.images
    assert (image.pixels.mode, image.pixels.size) == ("RGB", (image.width, image.height))
    return np.asarray(image.pixels).astype(int)


def png(width, height, depth, colour_type, rows, *chunks):
    """A PNG made byte by byte, for the kinds that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [
        (b"IHDR", header),
        *chunks,
        (b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))),
        (b"IEND", b""),
    ]
    packed = (
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) for kind, body in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(packed)
