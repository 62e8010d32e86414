"""Finds the input's files."""

import glob
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.sources.formats import choose, format_of_named
from pipeline.sources.options import InputOptions
from pipeline.sources.row import File, Shard
from pipeline.sources.table import FORMATS
from stages.core.errors import UsageError, first_line
from stages.io.address import is_web, locate, redact, redact_address, resolve, scheme_of, without_query

_STAMP_FIELDS = ("size", "ETag", "etag", "md5Hash", "blob_id", "mtime", "created")
_CLUTTER = ("thumbs.db", "desktop.ini", "_success")


@dataclass(frozen=True)
class Listing:
    shards: list[Shard]
    notices: list[str]
    described_images: int  # that lie beside metadata files


def list_input(options: InputOptions, is_output: Callable[[str], bool]) -> Listing:
    """The output is left out, should it lie inside the input."""
    roots, chosen, notices, described = [], {}, [], 0
    stamps: dict[str, str] = {}
    asked = None if options.format == "auto" else options.format
    for path in options.paths:
        root, found, named = _expand(path)
        addresses = list(found)
        stamps |= found
        roots.append(root)
        if named:
            chosen[addresses[0]] = asked or format_of_named(addresses[0])
            continue
        choice = choose(path, [address for address in addresses if not is_output(address)], asked)
        chosen |= choice.files
        described += choice.described_images
        if choice.unread:
            notices.append(f"Not read from {redact_address(path)}: {choice.unread}.")
    base = os.path.commonprefix([root.rstrip("/") + "/" for root in roots]).rpartition("/")[0] + "/"
    by_format: dict[str, list[File]] = {}
    for address, kind in chosen.items():
        by_format.setdefault(kind, []).append(File(address, without_query(address).removeprefix(base), stamps[address]))
    shards = []
    for kind, group in by_format.items():
        size = FORMATS[kind].files_per_shard
        shards += [Shard(kind, group[start : start + size]) for start in range(0, len(group), size)]
    return Listing(shards, notices, described)


def _expand(path: str) -> tuple[str, dict[str, str], bool]:
    """The folder that names are relative to, the files with their stamps, and whether the path names one file."""
    if not path.strip():
        raise UsageError("input.path is empty")
    address = resolve(path)
    try:
        store, inner = locate(address)
        if store.isfile(inner):
            return (
                without_query(address).rpartition("/")[0],
                {address: "" if is_web(address) else _stamp(store.info(inner))},
                True,
            )
        if is_web(address):
            raise UsageError(f"input.path: the server has no file at {redact_address(address)}")
        root = inner
        if store.isdir(inner):  # before globs, since a folder may be called "photos [1]"
            found = dict(_walk(store, inner))
        else:
            while glob.has_magic(root) and not store.isdir(root):
                root = root.rpartition("/")[0]
            pattern = glob.escape(root) + inner[len(root) :]
            found = dict(_glob(store, pattern)) if root != inner else {}
        found = {name: found[name] for name in sorted(found) if not _is_clutter(name[len(root) :])}
        if not found:
            raise UsageError(f"input.path: {redact_address(path)} matches no file{_neighbours(store, root)}")
    except UsageError:
        raise
    except Exception as error:  # each store's client has errors of its own
        raise UsageError(f"input.path: cannot list {redact_address(path)}: {redact(first_line(error))}") from None
    # The address as it was written keeps what the store leaves out of its own paths, such as the scheme.
    prefix = address[: address.rfind(inner)] if inner in address else f"{scheme_of(address)}://"
    return prefix + root, {prefix + name: stamp for name, stamp in found.items()}, False


def _stamp(info: dict[str, Any]) -> str:
    return " ".join(str(info[key]) for key in _STAMP_FIELDS if key in info)


def _glob(store: Any, pattern: str) -> Iterator[tuple[str, str]]:
    for name, info in store.glob(pattern, detail=True).items():
        yield from [(name, _stamp(info))] if info["type"] == "file" else _walk(store, name)


def _walk(store: Any, path: str) -> Iterator[tuple[str, str]]:
    if "local" not in store.protocol:
        yield from ((name, _stamp(info)) for name, info in store.find(path, detail=True).items())
    elif not os.path.isdir(path):
        yield path, ""
    else:  # unlike fsspec's, this walk follows links, and does not pass over a folder that it cannot read
        for folder, folders, names in os.walk(path, followlinks=True, onerror=_raise):
            here = os.path.realpath(folder) + "/"
            folders[:] = [
                name
                for name in folders
                if not name.startswith(".") and not here.startswith(os.path.realpath(f"{folder}/{name}") + "/")
            ]
            yield from ((os.path.join(folder, name), "") for name in names)


def _raise(error: OSError) -> None:
    raise error


def _is_clutter(relative: str) -> bool:
    steps = relative.strip("/").split("/")
    return any(step.startswith(".") or step == "__MACOSX" for step in steps) or steps[-1].lower() in _CLUTTER


def _neighbours(store: Any, path: str) -> str:
    while path and not store.isdir(path):
        path = path.rpartition("/")[0]
    names = sorted(name.rstrip("/").rpartition("/")[2] for name in store.ls(path, detail=False)) if path else []
    names = [name for name in names if not name.startswith(".")]
    listed = ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
    return f"; {path} holds {listed or 'nothing'}" if path else ""
