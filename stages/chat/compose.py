"""Makes a row's columns into a conversation and its list of images."""

import base64
import json
import math
import re
from collections.abc import Collection
from typing import Any

from pydantic import Field

from stages.chat import unused_media
from stages.chat.image_placement import Break, ImageSlot, Turn, UnplacedChat
from stages.chat.image_references import as_clip, pictures_in
from stages.chat.layouts import parse_chat, parse_tools
from stages.chat.prompt import Prompt, PromptOptions
from stages.core.conversation import Span
from stages.core.errors import RowError
from stages.core.options import Options
from stages.core.record import Picture, Record
from stages.io.address import redact

_NUMBERED_COLUMN = re.compile(r"image[ _]?(\d{1,4})")
_SURROGATE = re.compile("[\ud800-\udfff]")


class ColumnOptions(Options):
    id: str | None = None
    messages: str | None = None
    images: str | list[str] | None = None
    videos: str | list[str] | None = None
    image_root: str | None = None
    reference_turn: str | None = Field(None, min_length=1)
    max_images: int = Field(1024, ge=0)

    @property
    def id_column(self) -> str | None:
        return "id" if self.id is None else self.id or None

    def chat_column(self, columns: dict[str, Any]) -> str | None:
        for name in (self.messages,) if self.messages else ("messages", "conversations"):
            if columns.get(name) not in (None, ""):
                return name
        return None

    def image_columns(self, names: Collection[str]) -> list[str]:
        if self.images is not None:
            return [self.images] if isinstance(self.images, str) else self.images
        if plain := [name for name in ("images", "image") if name in names]:
            return plain
        numbered = {name: int(match[1]) for name in names if (match := _NUMBERED_COLUMN.fullmatch(name))}
        return sorted(numbered, key=numbered.__getitem__)

    def video_columns(self, names: Collection[str]) -> list[str]:
        if self.videos is not None:
            return [self.videos] if isinstance(self.videos, str) else self.videos
        if self.images == []:
            return []
        return [name for name in ("videos", "video") if name in names and name not in (self.id, self.images)]

    def media_columns(self, names: Collection[str]) -> list[str]:
        return self.image_columns(names) + self.video_columns(names)


class Compose:
    name = "render"

    def __init__(self, columns: ColumnOptions, prompt: PromptOptions) -> None:
        self._columns = columns
        self._prompt = Prompt(prompt)
        self._raw = prompt.raw is not None
        # Such a prompt says nothing of a row, so without an image the model would have nothing to answer about.
        self._needs_image = columns.images != [] and prompt.columns() <= set(columns.media_columns(prompt.columns()))

    def __call__(self, record: Record, columns: dict[str, Any], root: str) -> None:
        chat_column = self._columns.chat_column(columns)
        image_columns, video_columns = self._columns.image_columns(columns), self._columns.video_columns(columns)
        used = {chat_column, self._columns.id_column, *image_columns, *video_columns}
        others = {name: value for name, value in columns.items() if name not in used}
        record.input = _as_json(others)

        images = {name: pictures_in(columns.get(name), root) for name in image_columns}
        images |= {name: list(map(as_clip, pictures_in(columns.get(name), root))) for name in video_columns}
        self._check_count(sum(map(len, images.values())))
        for_marker: list[Picture] = []
        if chat_column:
            draft = parse_chat(columns[chat_column], root, parts_alone=self._columns.images == [])
            if isinstance(system := others.get("system"), str) and system.strip() and not _has_system_turn(draft):
                draft.turns.insert(0, Turn("system", [Span(system)], may_hold_markers=False))
            record.is_chat, record.tools = True, _plain_tools(others.get("tools"))
            if name := self._columns.reference_turn:
                record.input = _as_json(others | _take_reference(draft, name, others))
            unplaced = _unplaced(draft, images, from_config=False)
            draft.open_markers(len(unplaced) - draft.gaps, trusted_only=False)
        elif self._needs_image and not any(images.values()):
            raise RowError("no_image", "the row has no image, and the prompt takes nothing else from it")
        else:
            record.raw = self._raw
            draft = self._prompt.draft(columns, images)
            unplaced = _unplaced(draft, images, from_config=True)
            draft.open_markers(len(unplaced), trusted_only=True)
            if self._raw and not draft.gaps:  # the model's own marker places them, once it is known
                unplaced, for_marker = [], unplaced
            elif not draft.gaps and not draft.markers(trusted_only=True):
                user = next(turn for turn in draft.turns if turn.role == "user")
                user.items[:0] = [ImageSlot()] * len(unplaced)
        record.messages, media = draft.fill(unplaced)
        record.images, record.videos = ([one for one in media if one.is_video == kind] for kind in (False, True))
        if record.raw and record.videos:
            raise RowError("unsupported_part", "prompt.raw has no place for a clip; use prompt.user")
        if for_marker and record.images:
            raise RowError("image_count", "prompt.raw must place all of a row's images by column, or all by marker")
        record.images += for_marker
        self._check_count(len(record.images))
        if self._columns.images is None:
            unused_media.check_columns(record, others)
        if self._columns.images != []:
            unused_media.check_markers(record, any(map(_NUMBERED_COLUMN.fullmatch, image_columns)))
        if not all(message.parts for message in record.messages):
            raise RowError("empty_prompt", "the prompt is empty for this row, and the row has no image")
        if _SURROGATE.search("".join([record.input, *(turn.text + turn.reasoning for turn in record.messages)])):
            raise RowError("bad_text", "the row's text is not valid Unicode; save the file as UTF-8")

    def _check_count(self, images: int) -> None:
        if images > (limit := self._columns.max_images):
            raise RowError("too_many_images", f"the row has {images:,} images, over {limit:,} (input.max_images)")


def _has_system_turn(draft: UnplacedChat) -> bool:
    return any(turn.role == "system" for turn in draft.turns)


def _plain_tools(cell: Any) -> list[dict[str, Any]]:
    return json.loads(json.dumps(parse_tools(cell), default=str)) if cell == cell and cell else []


def _take_reference(draft: UnplacedChat, name: str, others: dict[str, Any]) -> dict[str, str]:
    """Takes a last assistant turn out of the chat."""
    if len(draft.turns) < 2 or draft.turns[-1].role != "assistant":
        return {}
    if others.get(name) is not None:
        raise RowError("bad_chat", f"the row already has a column {name}; give input.reference_turn another name")
    items = [item for item in draft.turns.pop().items if not isinstance(item, Break)]
    if len(texts := [item.text for item in items if isinstance(item, Span)]) < len(items):
        raise RowError("bad_chat", "the reference turn holds an image, which a column cannot keep")
    return {name: "".join(texts)}


def _unplaced(draft: UnplacedChat, images: dict[str, list[Picture]], from_config: bool) -> list[Picture]:
    """Places the clips, and the images of numbered columns. Returns the images that still have no place."""
    numbered = {
        int(match[1]): cell[0]
        for name, cell in images.items()
        if len(cell) == 1 and (match := _NUMBERED_COLUMN.fullmatch(name))
    }
    draft.place_numbered(numbered)
    placed = {id(item) for turn in draft.turns for item in turn.items}
    rest = [picture for cell in images.values() for picture in cell if id(picture) not in placed]
    stills = [picture for picture in rest if not picture.is_video]
    draft.place_clips([one for one in rest if one.is_video], from_config=from_config, has_images=bool(stills))
    return stills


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
