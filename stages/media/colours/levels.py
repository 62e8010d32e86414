"""Brings samples of over 8 bits down to 8, by the range that they use, so that none turns black or white."""

from typing import Any

import numpy as np

from stages.core.request import Array

_DEPTHS = (8, 10, 12, 14, 16)  # of the sensors whose values are kept in 16 bits


def to_8_bits(values: Array) -> tuple[Array, bool]:
    """Also says whether it went by the values, and not by their type's usual range."""
    floats = values.dtype.kind == "f"
    known = values[np.isfinite(values)] if floats else values
    least, most = (float(known.min()), float(known.max())) if known.size else (0, 0)
    usual = 1 if floats else 2**16 - 1
    if least < 0 or most > usual:
        low, high = (least, most) if least < most else (min(least, 0), max(most, 0))
    else:
        low, high = 0, usual if floats or not most else next(2**bits - 1 for bits in _DEPTHS if most < 2**bits)
    scaled = np.nan_to_num(values.astype(np.float64), copy=False, nan=low, posinf=high, neginf=low)
    scaled -= low
    scaled *= 255 / (high - low)
    return scaled.round(out=scaled).astype(np.uint8), (low, high) != (0, usual)


def has_16_bit_colour(image: Any) -> bool:
    """Pillow keeps the high byte of each such sample. It can tell only before the image is loaded."""
    return image.mode in ("RGB", "RGBA") and bool(image.tile) and ";16" in _raw_mode(image.tile[0])


def take_low_bytes(image: Any) -> None:
    """Makes such an image load its low bytes instead, by giving its decoder the other byte order."""
    mode = _raw_mode(image.tile[0])
    other = mode.partition(";")[0] + (";16L" if mode.endswith("B") else ";16B")
    image.tile = [
        tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:])) for tile in image.tile
    ]


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)
