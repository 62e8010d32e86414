"""Makes a row's columns into a conversation and its list of images."""

import base64
import json
import math
import re
from collections.abc import Collection
from typing import Any

from stages.address import redact
from stages.chat import parse_chat
from stages.draft import Draft, Gap
from stages.errors import RowError
from stages.image_cell import pictures_in
from stages.options import Options
from stages.prompt import Prompt, PromptOptions
from stages.record import Picture, Record

_NUMBERED_COLUMN = re.compile(r"image[ _]?(\d{1,4})")
_SURROGATE = re.compile("[\ud800-\udfff]")


class ColumnOptions(Options):
    id: str | None = None
    messages: str | None = None
    images: str | list[str] | None = None
    image_root: str | None = None

    @property
    def id_column(self) -> str | None:
        return "id" if self.id is None else self.id or None

    def chat_column(self, columns: dict[str, Any]) -> str | None:
        names = [self.messages] if self.messages else ["messages", "conversations"]
        return next((name for name in names if columns.get(name) not in (None, "")), None)

    def image_columns(self, names: Collection[str]) -> list[str]:
        if self.images is not None:
            return [self.images] if isinstance(self.images, str) else self.images
        numbered = {name: int(match[1]) for name in names if (match := _NUMBERED_COLUMN.fullmatch(name))}
        return [name for name in ("images", "image") if name in names] or sorted(numbered, key=numbered.__getitem__)


class Compose:
    name = "render"

    def __init__(self, columns: ColumnOptions, prompt: PromptOptions) -> None:
        self._columns = columns
        self._prompt = Prompt(prompt)
        self._raw = prompt.raw is not None

    def __call__(self, record: Record, columns: dict[str, Any], root: str) -> None:
        chat_column = self._columns.chat_column(columns)
        image_columns = self._columns.image_columns(columns)
        used = {chat_column, self._columns.id_column, *image_columns}
        others = {name: value for name, value in columns.items() if name not in used}
        record.input = _as_json(others)

        images = {name: pictures_in(columns.get(name), root) for name in image_columns}
        for_marker: list[Picture] = []
        if chat_column:
            draft = parse_chat(columns[chat_column], root)
            unplaced = _unplaced(draft, images)
            draft.open_markers(len(unplaced) - draft.gaps, trusted_only=False)
        else:
            record.raw = self._raw
            draft = self._prompt.draft(columns, images)
            unplaced = _unplaced(draft, images)
            draft.open_markers(len(unplaced), trusted_only=True)
            if self._raw and not draft.gaps:  # the model's own marker places them, once it is known
                unplaced, for_marker = [], unplaced
            elif not draft.gaps and not draft.markers(trusted_only=True):
                user = next(turn for turn in draft.turns if turn.role == "user")
                user.items[:0] = [Gap()] * len(unplaced)
        record.messages, record.images = draft.fill(unplaced)
        if for_marker and record.images:
            raise RowError("image_count", "prompt.raw must place all of a row's images by column, or all by marker")
        record.images += for_marker
        if not all(message.parts for message in record.messages):
            raise RowError("empty_prompt", "the prompt is empty for this row, and the row has no image")
        if _SURROGATE.search("".join([record.input, *(message.text for message in record.messages)])):
            raise RowError("bad_text", "the row's text is not valid Unicode; save the file as UTF-8")


def _unplaced(draft: Draft, images: dict[str, list[Picture]]) -> list[Picture]:
    """Places the images of numbered columns by their markers, and returns all that still have no place."""
    numbered = {
        int(match[1]): cell[0]
        for name, cell in images.items()
        if len(cell) == 1 and (match := _NUMBERED_COLUMN.fullmatch(name))
    }
    draft.place_numbered(numbered)
    placed = {id(item) for turn in draft.turns for item in turn.items}
    return [picture for cell in images.values() for picture in cell if id(picture) not in placed]


def _as_json(columns: dict[str, Any]) -> str:
    return json.dumps(_plain(columns), ensure_ascii=False)


def _plain(value: Any) -> Any:
    """The value in the types that strict JSON has."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, int) else str(value)
