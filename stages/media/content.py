"""A picture's encoded bytes as a stream: those that travel with its row, or the document where it lies."""

import hashlib
import io
import sys
from functools import lru_cache
from typing import IO

from stages.core.errors import RowError, first_line
from stages.core.record import Media
from stages.io.address import scheme_of
from stages.media.fetch import read_file


def content_of(picture: Media) -> IO[bytes]:
    if picture.data is not None or not picture.address:
        return io.BytesIO(picture.data or b"")
    if scheme_of(picture.address) != "file" or ".zip/" in picture.address.lower():
        return io.BytesIO(_whole(picture.address, picture.sha256))
    try:
        return open(picture.address, "rb")
    except OSError as error:
        raise RowError("unreadable", first_line(error), retryable=True) from None


@lru_cache(maxsize=2)
def _whole(address: str, sha256: str) -> bytes:
    """Where seeking is slow, it is read once for all of its pages. The fetch stage has checked its size."""
    content = read_file(address, sys.maxsize)
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise RowError("unreadable", "the file changed while the job was reading it", retryable=True)
    return content
