"""The input formats by name: how each is recognised, and what reads it."""

from collections.abc import Callable
from dataclasses import dataclass

from stages.chat.image_references import VIDEO_ENDINGS


@dataclass(frozen=True)
class SourceFormat:
    reader: str  # module:function, from a `File` and `ReadOptions` to rows
    endings: tuple[str, ...]
    # Recognises a file with no known ending by its first 512 bytes.
    starts: Callable[[bytes], bool] = lambda _: False
    # Of a folder's formats, those with the lowest are read. So JSON and text files yield to any other.
    priority: int = 0
    files_per_shard: int = 1
    may_be_metadata: bool = False  # as metadata.csv beside images


def _or_gzipped(*endings: str) -> tuple[str, ...]:
    return (*endings, *(f"{ending}.gz" for ending in endings))


_IMAGES = "jpg jpeg jpe jfif png apng webp gif bmp tif tiff avif heic heif jp2 ppm pgm pbm pdf"

FORMATS = {
    "images": SourceFormat("pipeline.sources.readers.images:read_image", tuple(_IMAGES.split()), files_per_shard=4096),
    "videos": SourceFormat("pipeline.sources.readers.images:read_video", VIDEO_ENDINGS, files_per_shard=4096),
    "csv": SourceFormat("pipeline.sources.readers.delimited:read_csv", _or_gzipped("csv"), may_be_metadata=True),
    "tsv": SourceFormat("pipeline.sources.readers.delimited:read_tsv", _or_gzipped("tsv"), may_be_metadata=True),
    "jsonl": SourceFormat(
        "pipeline.sources.readers.json_rows:read_json", _or_gzipped("jsonl", "ndjson"), may_be_metadata=True
    ),
    "json": SourceFormat(
        "pipeline.sources.readers.json_rows:read_json",
        _or_gzipped("json"),
        starts=lambda head: head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")) and not _is_tar(head),
        priority=1,
    ),
    "urls": SourceFormat("pipeline.sources.readers.text:read_urls", _or_gzipped("txt"), priority=2),
    "parquet": SourceFormat(
        "pipeline.sources.readers.parquet:read_parquet",
        ("parquet", "pq"),
        starts=lambda head: head.startswith(b"PAR1"),
        may_be_metadata=True,
    ),
    "webdataset": SourceFormat(
        "pipeline.sources.readers.webdataset:read_webdataset",
        ("tar", "tar.gz", "tgz"),
        starts=lambda head: _is_tar(head),
    ),
}


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"
