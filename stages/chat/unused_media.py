"""Finds media that a row plainly refers to, and that the model would not get."""

import re
from contextlib import suppress
from typing import Any

from stages.chat.cells import structured
from stages.chat.image_references import BARE_BASE64, IMAGE_ENDINGS, VIDEO_ENDINGS
from stages.core.conversation import Text
from stages.core.errors import RowError
from stages.core.record import Record
from stages.io.address import without_query

UNUSED = "unused_media"
_KINDS = {
    **dict.fromkeys((*IMAGE_ENDINGS, "svg"), "image"),
    **dict.fromkeys(VIDEO_ENDINGS, "video"),
    **dict.fromkeys(("wav", "mp3", "flac", "ogg", "opus", "m4a", "aac"), "audio"),
}
_MAGIC = {
    "image": re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|%PDF-|....ftyp(avi|hei|mif)", re.S),
    "video": re.compile(rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ", re.S),
    "audio": re.compile(rb"RIFF....WAVE|ID3|fLaC|OggS", re.S),
}
_NAMED = {
    "image": re.compile(r"image|img|photo|picture|screenshot|thumbnail|pdf", re.I),
    "video": re.compile(r"video", re.I),
    "audio": re.compile(r"audio", re.I),
}
_DATA_URI = re.compile(r"data:(image|video|audio)/")
# At the start or the end of a line, a marker is the training tools' convention. Inside a sentence, it is a word.
_MARKER = re.compile(r"(?m)^\s*<(image|video|audio)>|<(image|video|audio)>\s*$")
_NUMBERED_MARKER = re.compile(r"<image[ _](\d{1,4})>")
_LONGEST_ADDRESS = 4096
_TEXT_ALONE = "or input.images='[]' for text alone"


def media_by_column(columns: dict[str, Any]) -> dict[str, str]:
    """The columns that hold an image, a video or audio, each with which."""
    return {name: kind for name, cell in columns.items() if (kind := _kind_of(cell, name, depth=4))}


def check_columns(record: Record, others: dict[str, Any]) -> None:
    """Beside a row's own media, another such column is usually its source or a copy, which the scan only notes."""
    spoken: dict[str, Any] = {name: others[name] for name in ("audio", "audios") if record.is_chat and name in others}
    for name, kind in media_by_column(spoken if record.media else others).items():
        if kind == "audio":
            fix = "set input.images to the image column, or to '[]', to go on without it"
            raise RowError(UNUSED, f"the column {name} holds audio, which panscan cannot give a model: {fix}")
        fix = f"set input.{kind}s={name}, {_TEXT_ALONE}"
        raise RowError(UNUSED, f"the column {name} holds {kind}s that the model would not get: {fix}")


def check_markers(record: Record, has_numbered_columns: bool) -> None:
    """Of those that are still text, now that every image has its place."""
    parts = (part for turn in record.messages if turn.role != "assistant" for part in turn.parts)
    texts = [span.text for part in parts if isinstance(part, Text) for span in part.spans if not span.trusted]
    if "<" not in (text := "\n".join(texts)):
        return
    given = {"image": len(record.media), "video": len(record.videos), "audio": 0}
    lacking = [kind for found in _MARKER.findall(text) if text.count(f"<{(kind := ''.join(found))}>") > given[kind]]
    lacking += [
        f"image {number}"
        for number in _NUMBERED_MARKER.findall(text)
        if has_numbered_columns or int(number) > given["image"]
    ]
    if lacking:
        kind = lacking[0].partition(" ")[0]
        fix = "panscan gives a model no audio" if kind == "audio" else f"name its column in input.{kind}s"
        raise RowError(UNUSED, f"the text marks <{lacking[0]}>, and the row has nothing for it: {fix}, {_TEXT_ALONE}")


def _kind_of(cell: Any, name: str, depth: int) -> str | None:
    if isinstance(cell, bytes):
        return next((kind for kind, magic in _MAGIC.items() if magic.match(cell)), None)
    with suppress(ValueError):
        cell = structured(cell)
    if isinstance(cell, str):
        return _kind_of_text(cell.strip(), name)
    if not isinstance(cell, dict | list) or not depth:
        return None
    items = cell.items() if isinstance(cell, dict) else (("", item) for item in cell[:8])
    return next(filter(None, (_kind_of(item, f"{name} {key}", depth - 1) for key, item in items)), None)


def _kind_of_text(text: str, name: str) -> str | None:
    if uri := _DATA_URI.match(text):
        return uri[1]
    if len(text) > 64 and " " not in text and BARE_BASE64.fullmatch(text):
        return "image"
    if "." not in text or len(text) > _LONGEST_ADDRESS or "\n" in text:
        return None
    by_name = next((kind for kind, words in _NAMED.items() if words.search(name)), None)
    stem, _, ending = without_query(text).lower().rpartition(".")
    # A sentence may end in a file's name, and a text may cite a PDF.
    if stem and ending in _KINDS and (by_name or (ending != "pdf" and " " not in stem.partition("/")[0])):
        return _KINDS[ending]
    return by_name if "://" in text and " " not in text else None
