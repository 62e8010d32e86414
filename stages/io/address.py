"""Paths and URLs: making them absolute, opening them, and writing them down without their secrets."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote, urljoin

import fsspec

from stages.core.errors import first_line
from stages.io.credentials import mask, mask_widely

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{1,20}://[^\s\"'<>]+")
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
    """The file system and the path in it. Unlike `fsspec.open`, it reads neither `*` nor `::` as syntax."""
    scheme = scheme_of(address)
    kind = fsspec.get_filesystem_class(scheme)
    return kind(**kind._get_kwargs_from_urls(address)), kind._strip_protocol(address)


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
