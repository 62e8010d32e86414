"""The ways in which a cell or a chat part can hold an image."""

import base64
import binascii
from typing import Any
from urllib.parse import unquote_to_bytes

from stages.address import resolve
from stages.errors import RowError
from stages.record import Picture


def pictures_in(cell: Any, root: str) -> list[Picture]:
    """The images in a cell that holds none, one, or a list."""
    items = cell if isinstance(cell, list) else [cell]
    return [picture for item in items if (picture := picture_in(item, root))]


def picture_in(value: Any, root: str) -> Picture | None:
    if isinstance(value, dict):
        # Beside bytes, `datasets` keeps the file's former name as `path`, which is not an address.
        for key in ("bytes", "path", "url"):
            if isinstance(value.get(key), str | bytes):
                picture = picture_in(value[key], root)
                if picture and (page := value.get("page")) is not None:
                    if not isinstance(page, int):
                        raise RowError("bad_image_cell", "an image's page must be a whole number")
                    picture.page = page
                return picture
        if not any(value.values()):
            return None
    if isinstance(value, bytes):
        return Picture(data=value)
    if value is None:
        return None
    if not isinstance(value, str):
        raise RowError(
            "bad_image_cell", f"an image must be a path, a URL, bytes or {{bytes, path}}, not {type(value).__name__}"
        )
    value = value.strip()
    if value[:5].lower() == "data:":
        header, _, body = value.partition(",")
        return from_base64(body) if header.lower().endswith(";base64") else Picture(data=unquote_to_bytes(body))
    return Picture(address=resolve(value, root)) if value else None


def from_base64(text: str) -> Picture:
    packed = b"".join(unquote_to_bytes(text).split()).rstrip(b"=")
    try:
        return Picture(data=base64.b64decode(packed + b"=" * (-len(packed) % 4), altchars=b"-_", validate=True))
    except binascii.Error as error:
        raise RowError("bad_base64", f"the image's base64 cannot be decoded: {error}") from None
