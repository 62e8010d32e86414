"""Finds the input's files and their format."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.sources.options import Format, InputOptions
from pipeline.sources.row import File, Shard
from stages.address import is_web, locate, redact, redact_address, resolve, scheme_of
from stages.errors import UsageError, first_line

_IMAGES_PER_SHARD = 4096
_IMAGE_ENDINGS = "jpg jpeg jpe jfif png apng webp gif bmp tif tiff avif heic heif jp2 ppm pgm pbm pdf"
_FORMATS: dict[str, Format] = {
    **dict.fromkeys(_IMAGE_ENDINGS.split(), "images"),
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "parquet": "parquet",
    "pq": "parquet",
}
_CLUTTER = ("thumbs.db", "desktop.ini", "_success")
_SIDECARS = ("txt", "json", "md", "xmp", "caption")


@dataclass(frozen=True)
class Listing:
    shards: list[Shard]
    notices: list[str]


def list_input(options: InputOptions, is_output: Callable[[str], bool]) -> Listing:
    """The output is left out, should it lie inside the input."""
    roots, chosen, notices = [], {}, []
    for path in options.paths:
        root, addresses, named = _expand(path)
        roots.append(root)
        if named:
            chosen[addresses[0]] = _format_of_named(addresses[0], options)
            continue
        files, skipped = _choose(path, [address for address in addresses if not is_output(address)], options)
        chosen |= files
        if skipped:
            notices.append(f"Not read from {redact_address(path)}: {_tally(skipped)}.")
    base = os.path.commonprefix([root.rstrip("/") + "/" for root in roots]).rpartition("/")[0] + "/"
    by_format: dict[Format, list[File]] = {}
    for address, kind in chosen.items():
        by_format.setdefault(kind, []).append(File(address, _bare(address).removeprefix(base)))
    shards = []
    for kind, group in by_format.items():
        size = _IMAGES_PER_SHARD if kind == "images" else 1
        shards += [Shard(kind, group[start : start + size]) for start in range(0, len(group), size)]
    return Listing(shards, notices)


def _expand(path: str) -> tuple[str, list[str], bool]:
    """The folder that names are relative to, the files, and whether the path names one file."""
    if not path.strip():
        raise UsageError("input.path is empty")
    address = resolve(path)
    try:
        store, inner = locate(address)
        if store.isfile(inner):
            return _bare(address).rpartition("/")[0], [address], True
        if is_web(address):
            raise UsageError(f"input.path: the server has no file at {redact_address(address)}")
        root = inner
        if store.isdir(inner):  # before globs, since a folder may be called "photos [1]"
            found = list(_walk(store, inner))
        else:
            while glob.has_magic(root) and not store.isdir(root):
                root = root.rpartition("/")[0]
            pattern = glob.escape(root) + inner[len(root) :]
            found = [name for match in store.glob(pattern) for name in _walk(store, match)] if root != inner else []
        found = sorted({name for name in found if not _is_clutter(name[len(root) :])})
        if not found:
            raise UsageError(f"input.path: {redact_address(path)} matches no file{_neighbours(store, root)}")
    except UsageError:
        raise
    except Exception as error:  # each store's client has errors of its own
        raise UsageError(f"input.path: cannot list {redact_address(path)}: {redact(first_line(error))}") from None
    # The address as it was written keeps what the store leaves out of its own paths, such as the scheme.
    prefix = address[: address.rfind(inner)] if inner in address else f"{scheme_of(address)}://"
    return prefix + root, [prefix + name for name in found], False


def _walk(store: Any, path: str) -> Iterator[str]:
    if "local" not in store.protocol:
        yield from store.find(path)
    elif not os.path.isdir(path):
        yield path
    else:  # unlike fsspec's, this walk follows links, and does not pass over a folder that it cannot read
        for folder, folders, names in os.walk(path, followlinks=True, onerror=_raise):
            here = os.path.realpath(folder) + "/"
            folders[:] = [
                name
                for name in folders
                if not name.startswith(".") and not here.startswith(os.path.realpath(f"{folder}/{name}") + "/")
            ]
            yield from (os.path.join(folder, name) for name in names)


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


def _bare(address: str) -> str:
    return address.partition("?")[0] if is_web(address) else address


def _ending(address: str) -> str:
    return os.path.splitext(_bare(address))[1][1:].lower()


def _format_of_named(address: str, options: InputOptions) -> Format:
    kind = _FORMATS.get(_ending(address)) if options.format == "auto" else options.format
    if kind is None:
        formats = ", ".join(sorted(set(_FORMATS.values())))
        raise UsageError(
            f"input.path: cannot tell the format of {redact_address(address)}; set input.format ({formats})"
        )
    return kind


def _choose(path: str, addresses: list[str], options: InputOptions) -> tuple[dict[str, Format], list[str]]:
    """The files of a folder or glob that are rows or hold rows, and those others that the user may miss."""
    kinds = {address: _FORMATS.get(_ending(address)) for address in addresses}
    present = {kind for kind in kinds.values() if kind}
    if options.format != "auto":
        files = {
            a: options.format for a, kind in kinds.items() if kind == options.format or options.format not in present
        }
    elif "images" in present and len(present) > 1:
        table = next(address for address, kind in kinds.items() if kind not in ("images", None))
        raise UsageError(
            f"input.path: {redact_address(path)} holds both images and tables such as {table.rpartition('/')[2]}; "
            "name the table, or set input.format=images"
        )
    else:
        files = {address: kind for address, kind in kinds.items() if kind}
    if not files:
        raise UsageError(f"input.path: {redact_address(path)} has no images or tables, only {_tally(addresses)}")
    return files, [a for a, kind in kinds.items() if a not in files and not kind and _ending(a) not in _SIDECARS]


def _tally(addresses: list[str]) -> str:
    counts = Counter(f".{ending}" if (ending := _ending(address)) else "no ending" for address in addresses)
    return ", ".join(f"{count:,} file(s) with {ending}" for ending, count in counts.most_common(5)) or "its own output"
