"""Tells a file's format, and which of a folder's files hold the rows."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import get_args

from pipeline.sources.options import Format
from pipeline.sources.row import File
from stages.core.errors import UsageError
from stages.io.address import redact_address, without_query

IMAGE_ENDINGS = frozenset(
    [
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "png",
        "apng",
        "webp",
        "gif",
        "bmp",
        "tif",
        "tiff",
        "avif",
        "heic",
        "heif",
        "jp2",
        "ppm",
        "pgm",
        "pbm",
        "pdf",
    ]
)
_TEXT: dict[str, Format] = {
    "csv": "csv",
    "tsv": "tsv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "txt": "urls",
}
_FORMATS: dict[str, Format] = {
    **dict.fromkeys(IMAGE_ENDINGS, "images"),
    **_TEXT,
    **{f"{ending}.gz": kind for ending, kind in _TEXT.items()},
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("tar", "tar.gz", "tgz"), "webdataset"),
}
_SIDECARS = ("txt", "json", "md", "xmp", "caption")


@dataclass(frozen=True)
class Choice:
    files: dict[str, Format]
    unread: str  # the other files that the user may miss, in words
    described_images: int = 0  # that lie beside a metadata file


def is_metadata(address: str) -> bool:
    name = address.rpartition("/")[2].lower()
    return name.startswith("metadata.") and _format_of(name) in ("csv", "tsv", "jsonl", "parquet")


def format_of_named(address: str) -> Format:
    if kind := _format_of(address):
        return kind
    with File(address, without_query(address)).open() as stream:
        start = stream.read(512)
    if start.startswith(b"PAR1"):
        return "parquet"
    if start[257:262] == b"ustar":
        return "webdataset"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        return "json"
    formats = ", ".join(get_args(Format))
    raise UsageError(f"input.path: cannot tell the format of {redact_address(address)}; set input.format ({formats})")


def choose(path: str, addresses: list[str], asked: Format | None) -> Choice:
    kinds = {address: _format_of(address) for address in addresses}
    present = set(kinds.values())
    images = sum(kind == "images" for kind in kinds.values())
    described = 0
    if asked:
        files = {address: asked for address, kind in kinds.items() if kind == asked or asked not in present}
    elif images and (files := {address: kind for address, kind in kinds.items() if kind and is_metadata(address)}):
        described = images
    else:
        if "webdataset" in present:  # img2dataset writes a table and statistics beside each tar
            stems = {address.rpartition(".tar")[0] for address, kind in kinds.items() if kind == "webdataset"}
            kinds = {
                a: k for a, k in kinds.items() if a.removesuffix(".parquet").removesuffix("_stats.json") not in stems
            }
        # JSON and text files hold the rows only where nothing else does.
        ranks = ({"images", "csv", "tsv", "jsonl", "parquet", "webdataset"}, {"json"}, {"urls"})
        taken = next((rank for rank in ranks if rank & present), set())
        files = {address: kind for address, kind in kinds.items() if kind and kind in taken}
        if images and (table := next((a for a, kind in files.items() if kind != "images"), None)):
            raise UsageError(
                f"input.path: {redact_address(path)} holds both images and tables such as {table.rpartition('/')[2]}; "
                "name the table, or set input.format=images"
            )
    if not files:
        others = _tally(addresses) or "its own output"
        raise UsageError(f"input.path: {redact_address(path)} has no images or tables, only {others}")
    expected = {*_SIDECARS, *IMAGE_ENDINGS} if images else {"md"}
    return Choice(files, _tally([a for a in kinds if a not in files and _ending(a) not in expected]), described)


def _format_of(address: str) -> Format | None:
    return _FORMATS.get(_ending(address))


def _ending(address: str) -> str:
    stem, ending = os.path.splitext(without_query(address).lower())
    return (os.path.splitext(stem)[1] + ending if ending == ".gz" else ending)[1:]


def _tally(addresses: list[str]) -> str:
    counts = Counter(f".{ending}" if (ending := _ending(address)) else "no ending" for address in addresses)
    return ", ".join(f"{count:,} file(s) with {ending}" for ending, count in counts.most_common(5))
