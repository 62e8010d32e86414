"""Tars in which neighbouring members with one stem are a sample, as img2dataset writes them."""

import json
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from pipeline.sources.formats import IMAGE_ENDINGS
from pipeline.sources.options import ReadOptions
from pipeline.sources.row import File, Row
from stages.chat.image_references import VIDEO_ENDINGS
from stages.core.errors import RowError, first_line

_TEXT_ENDINGS = ("txt", "text", "caption", "cls", "json")


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end, which would lose rows in silence."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                raise
            raise tarfile.ReadError(f"the tar is cut short or damaged ({error})") from None


def read_webdataset(file: File, reading: ReadOptions) -> Iterator[Row]:
    with file.open() as stream, tarfile.open(fileobj=stream, mode="r|*", tarinfo=_StrictHeader) as tar:
        for number, (key, members) in enumerate(groupby(_members(tar), lambda member: member[0]), 1):
            row = Row(file, f"{file.name}#row={number}", {"id": key})
            images: dict[str, Any] = {}
            for _, ending, member in members:
                try:
                    if ending.rpartition(".")[2] in IMAGE_ENDINGS:
                        images[ending] = _content(tar, member, reading.max_image_bytes, "fetch.max_bytes")
                    elif ending.rpartition(".")[2] in VIDEO_ENDINGS:
                        clip = _content(tar, member, reading.max_image_bytes, "fetch.max_bytes")
                        is_named = ending in reading.input.video_columns([])
                        row.columns.setdefault(ending if is_named else "video", []).append(clip)
                    elif ending.rpartition(".")[2] in _TEXT_ENDINGS:
                        text = _content(tar, member, reading.input.max_line_length, "input.max_line_length").decode(
                            "utf-8-sig"
                        )
                        row.columns[ending] = json.loads(text) if ending.endswith("json") else text
                    else:
                        row.notices = (f"Not read from the tars: members that end in .{ending}.",)
                except RowError as error:
                    row.error = error
                except (ValueError, RecursionError) as error:
                    row.error = RowError("bad_row", f"{member.name} in {file.name} cannot be read: {first_line(error)}")
            # With several images, each is also a column of its own, for input.images to choose from.
            named = reading.input.image_columns([])
            row.columns |= {name: images[name] for name in named if name in images} or {"image": list(images.values())}
            yield row


def _members(tar: Any) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Each file's key and ending."""
    while member := tar.next():
        tar.members.clear()  # or it keeps them all
        folder, slash, name = member.name.removeprefix("./").rpartition("/")
        stem, _, ending = name.partition(".")
        if (member.isfile() or member.islnk() or member.issym()) and stem and ending:
            yield folder + slash + stem, ending.lower(), member


def _content(tar: Any, member: tarfile.TarInfo, limit: int, key: str) -> bytes:
    if not member.isfile():
        raise RowError("bad_row", f"{member.name} is a link, which cannot be followed in a streamed tar")
    if member.size > limit:
        raise RowError("too_large", f"{member.name} has over {limit:,} bytes ({key})")
    return tar.extractfile(member).read()
