"""Paths and URLs: making them absolute, opening them, and writing them down without their secrets."""

import os
import re
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote, urljoin

import fsspec
from fsspec.implementations.zip import ZipFileSystem

from stages.core.errors import first_line
from stages.io.credentials import mask, mask_widely

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{1,20}://[^\s\"'<>]+")
_IN_ZIP = re.compile(r"(.*?\.zip)/(.*)", re.IGNORECASE | re.DOTALL)
_REMOTE_ZIP_SECONDS = 600  # for which its table of contents is kept
_opening_zip = threading.Lock()
LONG_HEADERS: dict[str, Any] = {"max_line_size": 2**18, "max_field_size": 2**18}  # as browsers allow; aiohttp has 8 kB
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
        with _opening_zip:
            archive = _zip_at(inside[1], _version_of(inside[1]))
        if archive is not None:
            return archive, inside[2]
    return _locate(address)


def _locate(address: str) -> tuple[Any, str]:
    """Unlike `fsspec.open`, it reads neither `*` nor `::` as syntax."""
    kind = fsspec.get_filesystem_class(scheme_of(address))
    options = kind._get_kwargs_from_urls(address) | ({"client_kwargs": LONG_HEADERS} if is_web(address) else {})
    return kind(**options), kind._strip_protocol(address)


def _version_of(address: str) -> float:
    if scheme_of(address) != "file":
        return time.monotonic() // _REMOTE_ZIP_SECONDS
    return os.stat(address).st_ctime_ns if os.path.exists(address) else 0


@lru_cache(maxsize=16)
def _zip_at(address: str, _version: float) -> Any:
    store, path = _locate(address)
    if not store.isfile(path):
        return None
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
    except OSError:
        raise
    except Exception as error:
        raise OSError(redact(first_line(error))) from error


def redact(text: str) -> str:
    """The text with passwords, tokens and signatures taken out of its URLs."""
    if "://" not in text:
        return text
    return _URL.sub(lambda found: mask(url := found[0].rstrip(_PUNCTUATION)) + found[0][len(url) :], text)


def redact_widely(text: str) -> str:
    return _URL.sub(lambda url: mask_widely(url[0]), text) if "://" in text else text


def redact_address(address: str) -> str:
    """Like `redact`, for a text that is one address, which may hold spaces."""
    return mask(address) if _SCHEME.match(address) else address
