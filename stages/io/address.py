"""Paths and URLs: making them absolute, opening them, and writing them down without their secrets."""

import os
import re
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote, urljoin

import fsspec
from fsspec.implementations.zip import ZipFileSystem

from stages.core.errors import first_line
from stages.io.credentials import mask
from stages.io.guard import table_session
from stages.io.object_store import EXTRAS, ObjectStore
from stages.io.outage import OutageError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{1,20}://[^\s\"'<>]+")
_IN_ZIP = re.compile(r"(.*?\.zip)/(.*)", re.IGNORECASE | re.DOTALL)
_STAMP_FIELDS = ("size", "ETag", "etag", "md5Hash", "blob_id", "mtime", "created", "CRC")
_opening_zip = threading.Lock()
_PUNCTUATION = ".,:!?)]}"  # of the sentence that a URL stands in


def scheme_of(address: str) -> str:
    match = "://" in address and _SCHEME.match(address)
    return match[1].lower() if match else "file"


def is_web(address: str) -> bool:
    return scheme_of(address) in ("http", "https")


def without_query(address: str) -> str:
    return address.partition("?")[0] if "?" in address and is_web(address) else address


def resolve(reference: str, root: str | None = None) -> str:
    """An absolute path or a URL. A relative reference starts from `root`, or else from the current folder."""
    if root and root[0] == "/" and root[-1] != "/" and reference[:1] not in "/~" and "://" not in reference:
        return os.path.normpath(f"{root}/{reference}")  # the usual case, which a second run meets for every row
    if reference[:7].lower() == "file://":
        return os.path.abspath(unquote(reference[7:].removeprefix("localhost")))
    if _SCHEME.match(reference):
        return reference
    if reference.startswith("~/"):
        return os.path.expanduser(reference)
    if root is None or scheme_of(root) == "file" or (os.path.isabs(reference) and not is_web(root)):
        return os.path.abspath(os.path.join(root or "", reference))
    if is_web(root):
        return urljoin(root.rstrip("/") + "/", quote(reference))
    scheme, _, folder = root.partition("://")
    return f"{scheme}://{os.path.normpath(os.path.join(folder, reference))}"


def locate(address: str) -> tuple[Any, str]:
    """The file system and the path in it. A zip counts as a folder, as in `photos.zip/cats/1.jpg`."""
    if (inside := _IN_ZIP.fullmatch(address)) and not is_web(address):
        info = info_of(*_locate(inside[1]))
        if info and info["type"] == "file":
            with _opening_zip:
                return _zip_at(inside[1], stamp_of(info)), inside[2]
    return _locate(address)


def _locate(address: str) -> tuple[Any, str]:
    """Unlike `fsspec.open`, it reads neither `*` nor `::` as syntax."""
    try:
        kind = fsspec.get_filesystem_class(scheme := scheme_of(address))
    except ImportError as error:
        if not (extra := EXTRAS.get(scheme)):
            raise
        cause = first_line(error.__cause__ or error)
        raise ImportError(f"{scheme}:// needs the `{extra}` extra: pip install '.[{extra}]' ({cause})") from None
    if "#" in address and "#" not in kind._strip_protocol(address):  # adlfs would take it for another blob
        raise ValueError("this store's client cannot reach a name that holds #")
    # A client lasts as long as the process, and would go on giving a listing's names and sizes after they changed.
    own = {"get_client": table_session} if is_web(address) else {"use_listings_cache": False}
    client = kind(**kind._get_kwargs_from_urls(address), **own)
    return _object_store(client, scheme) if scheme in EXTRAS else client, kind._strip_protocol(address)


_object_store = lru_cache(maxsize=64)(ObjectStore)


def info_of(store: Any, path: str) -> dict[str, Any] | None:
    """None if nothing is there. fsspec's `exists`, `isfile` and `isdir` say that on any error, too."""
    try:
        with store_errors():
            try:
                return store.info(path)
            except PermissionError:  # S3's answer for a name that is no object, if only a prefix may be listed
                found = store.ls(path, detail=True)
                return next((one for one in found if one["name"] == path), {"type": "directory"}) if found else None
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_file(store: Any, path: str) -> bool:
    return (info_of(store, path) or {}).get("type") == "file"


def is_folder(store: Any, path: str) -> bool:
    return (info_of(store, path) or {}).get("type") == "directory"


def stamp_of(info: dict[str, Any]) -> str:
    """Changes with a file's content. It starts with the size."""
    return " ".join(str(info[key]) for key in _STAMP_FIELDS if key in info)


@lru_cache(maxsize=16)
def _zip_at(address: str, _stamp: str) -> Any:
    store, path = _locate(address)
    try:
        archive = ZipFileSystem(store.open(path, "rb"))
    except zipfile.BadZipFile as error:
        raise OSError(f"the zip is damaged or cut short ({error})") from None
    if len(set(names := archive.zip.namelist())) < len(names):
        raise OSError("the zip holds two files under one name")
    archive.ls("")  # builds its listing, which threads would otherwise see half made
    return archive


@contextmanager
def store_errors() -> Iterator[None]:
    """Around a call to a file system: turns the exceptions that each store's client defines into `OSError`."""
    try:
        yield
    except (OSError, OutageError):
        raise
    except Exception as error:
        raise OSError(redact(first_line(error))) from error


def redact(text: str) -> str:
    """The text with passwords, tokens and signatures taken out of its URLs."""
    if "://" not in text:
        return text
    return _URL.sub(lambda found: mask(url := found[0].rstrip(_PUNCTUATION)) + found[0][len(url) :], text)


def redact_address(address: str) -> str:
    """Like `redact`, for a text that is one address, which may hold spaces."""
    return mask(address) if _SCHEME.match(address) else address
