"""Values from the user's own Python: a row in the types that the readers give, and a function's results in Arrow's."""

import io
import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from stages.core.errors import RowError, first_line

_ORIENTATION = 0x0112
_IN_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def as_cell(value: Any) -> Any:
    """An image becomes bytes that hold the same pixels, and pandas' ways to say null become None."""
    if isinstance(value, str | bytes | int) or value is None:
        return value
    if isinstance(value, Mapping):
        return {name: as_cell(item) for name, item in value.items()}
    is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1
    if is_pixels and value.ndim == 3 and len(value) == 1 and value.shape[2] > 4:
        value = value[0]  # as Ray holds a grey image beside coloured ones
    if isinstance(value, Image.Image) or (is_pixels and value.shape[2:] in ((), (1,), (3,), (4,))):
        return _encoded(value)
    if isinstance(value, np.ndarray | np.generic):
        return as_cell(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(as_cell, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    pandas = sys.modules.get("pandas")
    is_null = (pandas and (value is pandas.NA or value is pandas.NaT)) or (isinstance(value, float) and value != value)
    return None if is_null else value


def arrow_type_of(chunks: Iterable[list[Any]]) -> pa.DataType:
    """The one that holds all these JSON values, or else text."""
    try:
        kinds = [pa.schema({"value": pa.array(values).type}) for values in chunks]
        kind = pa.unify_schemas(kinds, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError, ValueError):
        return pa.string()
    return pa.string() if kind == pa.null() or "struct<>" in str(kind) else kind  # parquet has no empty struct


def as_arrow(values: list[Any]) -> pa.Array:
    kind = arrow_type_of([values])
    return pa.array(list(map(as_text, values)) if kind == pa.string() else values, kind)


def as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _encoded(image: Any) -> bytes | RowError:
    """An error stands in the cell, and fails the row if the cell is used as an image."""
    try:
        if isinstance(image, np.ndarray):
            image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
        (exif := Image.Exif()).update({tag: one for tag, one in image.getexif().items() if tag == _ORIENTATION})
        image.save(stream := io.BytesIO(), "PNG" if image.mode in _IN_PNG else "TIFF", compress_level=1, exif=exif)
    except Exception as error:  # Pillow reads a file only now, and raises many kinds on a damaged or closed one
        return RowError("broken_image", f"the image is damaged or empty, or its file is closed: {first_line(error)}")
    return stream.getvalue()
