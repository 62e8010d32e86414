"""A row from the user's own Python, in the types that the readers give."""

import io
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

_IN_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def as_cell(value: Any) -> Any:
    """An image becomes bytes that hold the same pixels, and pandas' ways to say null become None."""
    if isinstance(value, str | bytes | int) or value is None:
        return value
    if isinstance(value, Mapping):
        return {name: as_cell(item) for name, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4):
        value = Image.fromarray(value)
    if isinstance(value, Image.Image):
        kind = "PNG" if value.mode in _IN_PNG else "TIFF"
        (exif := Image.Exif()).update({tag: one for tag, one in value.getexif().items() if tag == 0x0112})
        value.save(stream := io.BytesIO(), kind, compress_level=1, exif=exif)
        return stream.getvalue()
    if isinstance(value, np.ndarray | np.generic):
        return as_cell(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(as_cell, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    pandas = sys.modules.get("pandas")
    is_null = (pandas and (value is pandas.NA or value is pandas.NaT)) or (isinstance(value, float) and value != value)
    return None if is_null else value
