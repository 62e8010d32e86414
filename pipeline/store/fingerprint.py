"""Tells cheaply that a row has not changed since it was done. For the other rows there is `pipeline.planning.recheck`.

A stored fingerprint has two halves. Both cover the row's columns. The quick one adds its image files' sizes and times,
and the exact one their content. So a file is read again only if it was touched. In a folder that may hold
the results of several settings, their id follows, after a hyphen.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

from pipeline.sources.options import InputOptions
from pipeline.sources.row import Row
from stages.chat.image_references import pictures_in
from stages.chat.layouts import parse_chat
from stages.core.errors import RowError
from stages.core.record import Fingerprint, Picture, Record
from stages.io.address import locate, redact, redact_widely, resolve, scheme_of

NO_FINGERPRINT = "0" * 32
_OF_A_FILE = ("image", "video", "page", "pages")


def fingerprint_of(row: Row, options: InputOptions, salt: str = "", shared: Sequence[str] = ()) -> Fingerprint:
    """`salt` is whatever else decides on the row, and `shared` the local images that every row is given."""
    remasked = b""
    if row.is_file:  # its own columns say where the file lies, which a copy changes
        added = sorted(item for item in row.columns.items() if item[0] not in _OF_A_FILE)
        text, files = _hash((_ENCODER.encode(added) if added else "").encode() + salt.encode()), [row.file.address]
    else:
        chat, images = options.chat_column(row.columns), options.media_columns(row.columns)
        root = resolve(options.image_root) if options.image_root else row.file.folder
        values = sorted([item for item in row.columns.items() if item[1] is not None])
        remote_root = root if "://" in root else None
        cells = _ENCODER.encode([values, chat, images, remote_root, row.error and row.error.kind])
        text = _hash((cells + salt).encode())
        # panscan 0.1 masked more than credentials. Its results for such rows fail the quick test, and are mended.
        if "://" in cells and ("=" in cells or "@" in cells) and redact(cells) != redact_widely(cells):
            remasked = b"remasked"
        files = _local_files(row, chat, images, root)
    files += shared
    stamps = [row.file.stamp if "://" in address else _stamp(address) for address in files]
    return Fingerprint(_hash(text + remasked + " ".join(stamps).encode()), text, tuple(files))


def stored_form(record: Record) -> str:
    if not (known := record.fingerprint):
        return NO_FINGERPRINT
    hashes = {picture.address: picture.sha256 for picture in record.media}
    halves = known.quick + _exact(known, [hashes.get(address, "") for address in known.files])
    return halves.hex() + (known.settings and f"-{known.settings}")


def settings_in(stored: str) -> str:
    return stored[33:]


def quick_halves(stored: list[str]) -> bytes:
    return bytes.fromhex("".join(text[:16] for text in stored))


def exact_matches(record: Record, stored: str) -> bool:
    return stored_form(record)[16:32] == stored[16:32]


def _exact(known: Fingerprint, file_hashes: list[str]) -> bytes:
    return _hash(known.text + " ".join(file_hashes).encode())


def _local_files(row: Row, chat: str | None, images: list[str], root: str) -> list[str]:
    items: list[Any] = []
    try:
        for name in images:
            items += pictures_in(row.columns.get(name), root)
        if chat:
            items += [item for turn in parse_chat(row.columns[chat], root).turns for item in turn.items]
    except RowError:
        pass  # the row will fail when it is read
    return sorted({i.address for i in items if isinstance(i, Picture) and i.address and scheme_of(i.address) == "file"})


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except NotADirectoryError:
        return _stamp_in_zip(path)
    except (OSError, ValueError):
        return "absent"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"  # unlike mtime, ctime cannot be set back


def _stamp_in_zip(address: str) -> str:
    try:
        store, path = locate(address)
        return "{size}:{CRC}".format_map(store.info(path))
    except (OSError, KeyError):
        return "absent"


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


_ENCODER = json.JSONEncoder(
    default=lambda value: hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value),
    skipkeys=True,
    check_circular=False,
)
