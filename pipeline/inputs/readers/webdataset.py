"""Tars in which neighbouring members with one stem are a sample, as img2dataset writes them."""

import json
import tarfile
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

from pipeline.inputs.formats import IMAGE_ENDINGS
from pipeline.inputs.options import ReadOptions
from pipeline.inputs.row import File, Row
from stages.chat.image_references import VIDEO_ENDINGS
from stages.core.errors import RowError, first_line
from stages.core.units import MIB

_TEXT_ENDINGS = ("txt", "text", "caption", "cls", "json")
_LOOK_AHEAD_BYTES = 128 * MIB
_SPLIT = "Some tar members have dots in their names, so a sample's key is taken to end at the last dot."


class _Member(NamedTuple):
    key: str
    ending: str  # all that follows the key, such as left.jpg
    content: bytes | RowError | None  # None for a kind that is not read

    @property
    def kind(self) -> str:
        return self.ending.rpartition(".")[2].lower()

    @property
    def is_media(self) -> bool:
        return self.kind in IMAGE_ENDINGS or self.kind in VIDEO_ENDINGS

    def at_last_dot(self) -> "_Member":
        return self._replace(key=f"{self.key}.{self.ending}".rpartition(".")[0], ending=self.kind)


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
        for number, (key, members, was_split) in enumerate(_samples(_members(tar, reading), reading), 1):
            row = Row(file, f"{file.name}#row={number}", {"id": key}, notices=(_SPLIT,) * was_split)
            _fill(row, members, reading)
            yield row


def _fill(row: Row, members: Iterator[_Member], reading: ReadOptions) -> None:
    images: dict[str, Any] = {}
    endings = set()
    for member in members:
        ending, content, name = member.ending.lower(), member.content, f"{member.key}.{member.ending}"
        if content is None:
            row.notices += (f"Not read from the tars: members that end in .{ending}.",)
        elif isinstance(content, RowError):
            row.error = content
        elif ending in endings:
            row.error = RowError("bad_row", f"{name} is in {row.file.name} twice")
        elif len(images) > reading.input.max_images:
            row.error = RowError("too_many_images", f"{member.key} has too many images (input.max_images)")
        elif member.kind in IMAGE_ENDINGS:
            images[ending] = content
        elif member.kind in VIDEO_ENDINGS:
            row.columns.setdefault(ending if ending in reading.input.video_columns([]) else "video", []).append(content)
        else:
            try:
                text = content.decode("utf-8-sig")
                row.columns[ending] = json.loads(text) if member.kind == "json" else text
            except (ValueError, RecursionError) as error:
                row.error = RowError("bad_row", f"{name} in {row.file.name} cannot be read: {first_line(error)}")
        endings.add(ending)
    # With several images, each is also a column of its own, for input.images to choose from.
    named = reading.input.image_columns([])
    row.columns |= {name: images[name] for name in named if name in images} or {"image": list(images.values())}


def _samples(members: Iterator[_Member], reading: ReadOptions) -> Iterator[tuple[str, Iterator[_Member], bool]]:
    """WebDataset ends a key at the first dot. That would make one sample of `shot.1.jpg` and `shot.2.jpg`."""
    for key, group in groupby(members, lambda member: member.key):
        ahead, size = [], 0
        for member in group:
            ahead.append(member)
            size += len(member.content) if isinstance(member.content, bytes) else 0
            if len(ahead) > reading.input.max_images + 1 or size > _LOOK_AHEAD_BYTES:
                break
        whole = chain(ahead, group)  # noqa: B031
        if _are_apart(ahead, reading.input.media_columns([])):
            stems = groupby(map(_Member.at_last_dot, whole), lambda member: member.key)
            yield from ((stem, own, True) for stem, own in stems)
        else:
            yield key, whole, False


def _are_apart(members: list[_Member], named: list[str]) -> bool:
    """They are if dotted images have texts of their own, or are numbered, and no text belongs to them all."""
    if not any("." in member.ending for member in members) or any(
        "." in member.ending and member.ending.lower() in named for member in members
    ):
        return False
    media = {member.ending.rpartition(".")[0] for member in members if member.is_media}
    texts = {member.ending.rpartition(".")[0] for member in members if member.kind in _TEXT_ENDINGS}
    if texts:
        return bool(media & texts - {""}) and "" not in texts - media
    return bool(media) and all(any(map(str.isdigit, middle)) for middle in media)


def _members(tar: Any, reading: ReadOptions) -> Iterator[_Member]:
    while info := tar.next():
        tar.members.clear()  # or it keeps them all
        folder, slash, name = info.name.removeprefix("./").rpartition("/")
        stem, _, ending = name.partition(".")
        if not (info.isfile() or info.islnk() or info.issym()) or not stem or not ending:
            continue
        member = _Member(folder + slash + stem, ending, None)
        if member.is_media:
            member = member._replace(content=_content(tar, info, reading.max_image_bytes, "fetch.max_bytes"))
        elif member.kind in _TEXT_ENDINGS:
            limit = reading.input.max_line_length
            member = member._replace(content=_content(tar, info, limit, "input.max_line_length"))
        yield member


def _content(tar: Any, member: tarfile.TarInfo, limit: int, key: str) -> bytes | RowError:
    if not member.isfile():
        return RowError("bad_row", f"{member.name} is a link, which cannot be followed in a streamed tar")
    if member.size > limit:
        return RowError("too_large", f"{member.name} has over {limit:,} bytes ({key})")
    return tar.extractfile(member).read()
