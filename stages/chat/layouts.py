"""Reads a row's own chat, in the shapes that the main training and serving tools give it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stages.chat.cells import structured
from stages.chat.image_placement import Break, ImageSlot, Item, Turn, UnplacedChat, VideoSlot
from stages.chat.image_references import as_clip, from_base64, picture_in, pictures_in
from stages.core.conversation import Span
from stages.core.errors import RowError
from stages.core.record import Media

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_VIDEO_TYPES = ("video", "video_url", "input_video")
_VIDEO_KEYS = ("video", "url", "path", "video_url")
_IMAGE_KEYS = ("image", "url", "path", "image_url")
_BLOB_KEYS = ("inline_data", "inlineData", "file_data", "fileData")  # Gemini's
_IMAGES_OF_A_TURN = ("images", "image", "image_url", "image_urls", "image_path", "image_paths")
_CLIPS_OF_A_TURN = ("videos", "video", "video_url", "video_path")
_OTHER_MEDIA = ("audios", "audio", "files", "attachments", "experimental_attachments")
_TAGGED = re.compile(r"<img>([^<>\n]{1,2000}?\.\w{3,4}|https?://[^<>\s]{1,2000})</img>")  # Qwen-VL's and ms-swift's


def parse_chat(cell: Any, root: str, parts_alone: bool = False) -> UnplacedChat:
    """With `parts_alone`, media count only in a turn's content parts."""
    with suppress(ValueError):
        cell = structured(cell)
    if isinstance(cell, str):
        raise _bad("the chat is text that is not JSON; for a plain question, use prompt.user")
    if not isinstance(cell, list) or not cell:
        raise _bad("the chat must be a list of one or more turns")
    turns = [_turn(turn, number, root) for number, turn in enumerate(cell, 1)]
    for number, (turn, fields) in enumerate(zip(turns, cell, strict=True), 1) if not parts_alone else ():
        _add_own_media(turn, fields, number, root)
    return UnplacedChat(turns)


def parse_tools(cell: Any) -> list[dict[str, Any]]:
    """A list of function schemas, or its JSON, as ShareGPT keeps it."""
    with suppress(ValueError):
        cell = structured(cell)
    tools = [cell] if isinstance(cell, dict) else cell or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise _bad("the tools column must be a list of function schemas, or its JSON")
    return _without_nulls(tools)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every tool the keys of all the others."""
    if isinstance(value, dict):
        return {k: _without_nulls(item) for k, item in value.items() if item is not None or k in ("default", "const")}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _add_own_media(turn: Turn, fields: dict[str, Any], number: int, root: str) -> None:
    """A turn's own lists, as Ollama has them, go to its markers, or else before its text."""
    if other := next((key for key in _OTHER_MEDIA if fields.get(key)), None):
        raise RowError("unsupported_part", f"turn {number} has {other}, which panscan cannot pass to the model")
    if turn.may_hold_markers:
        turn.items = [piece for item in turn.items for piece in _untagged(item, root)]
    images, clips = (
        [picture for key in keys if key in fields for picture in pictures_in(fields[key], root)]
        for keys in (_IMAGES_OF_A_TURN, _CLIPS_OF_A_TURN)
    )
    turn.place_own(images, is_video=False)
    turn.place_own(list(map(as_clip, clips)), is_video=True)


def _untagged(item: Item, root: str) -> Iterator[Item]:
    if not isinstance(item, Span) or len(pieces := _TAGGED.split(item.text)) == 1:
        yield item
        return
    for index, piece in enumerate(pieces):
        if piece:
            yield (index % 2 and picture_in(piece, root)) or Span(piece)


def ends_with_assistant(cell: Any) -> bool:
    if not isinstance(cell, list) or not cell or not isinstance(cell[-1], dict):
        return False
    role = str(_first(cell[-1], "role", "from")).lower()
    return _ROLES.get(role, role) == "assistant"


def _turn(turn: Any, number: int, root: str) -> Turn:
    if not isinstance(turn, dict):
        raise _bad(f"turn {number} is not an object with a role and content")
    role, content = _first(turn, "role", "from"), _first(turn, "content", "value", "parts")
    if turn.get("tool_calls") or turn.get("function_call"):
        raise RowError("unsupported_part", f"turn {number} has tool calls, which panscan cannot pass to the model")
    if not isinstance(role, str) or not role.replace("_", "").isalnum():
        raise _bad(f"turn {number} needs a `role` or `from` that is one word")
    role = _ROLES.get(role.lower(), role.lower())
    reasoning = _first(turn, *_REASONING) or ""
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in _REASONING]
        reasoning = reasoning or "".join(str(_first(part, "text", *_REASONING) or "") for part in thoughts)
        content = [part for part in content if part not in thoughts]
    if not isinstance(reasoning, str):
        raise _bad(f"the reasoning of turn {number} is not text")
    if content is None and any(turn.get(key) for key in (*_IMAGES_OF_A_TURN, *_CLIPS_OF_A_TURN)):
        content = ""
    if isinstance(content, str):
        return Turn(role, [Span(content)], reasoning=reasoning)
    if not isinstance(content, list) or not content:
        raise _bad(f"turn {number} needs a `content` or `value` that is text or a list of parts")
    items = [item for part in content for item in (*_part(part, number, root), Break())]
    return Turn(role, items, may_hold_markers=False, reasoning=reasoning)


def _part(part: Any, number: int, root: str) -> list[Item]:
    if isinstance(part, str):
        return [Span(part)]
    if not isinstance(part, dict):
        raise _bad(f"turn {number} has a part that is neither text nor an object")
    # Arrow gives every part every key, so null means absent.
    if isinstance(blob := _first(part, *_BLOB_KEYS), dict):
        return [_blob(blob, number, root)]
    text, shown = part.get("text"), any(map(_is_filled, map(part.get, (*_IMAGE_KEYS, "base64"))))
    medium = "image" if shown else "video" if _is_filled(_first(part, "video", "video_url")) else None
    kind = part.get("type") or ("text" if text is not None else medium)
    if kind not in _TEXT_TYPES:
        return [_medium(part, kind, number, root), *([Span(text)] if isinstance(text, str) and text else [])]
    if not isinstance(text, str):
        raise _bad(f"turn {number} has a text part with no text")
    has_own = any(_is_filled(part.get(key)) for key in ("image", "image_url", "video", "video_url"))
    return [*([_medium(part, medium, number, root)] if has_own else []), Span(text)]


def _medium(part: dict[str, Any], kind: Any, number: int, root: str) -> Item:
    if kind in _VIDEO_TYPES:
        if isinstance(source := _first(part, *_VIDEO_KEYS), list):
            raise RowError("unsupported_part", f"turn {number} has a video as a list of frames; give them as images")
        return as_clip(clip) if (clip := picture_in(source, root)) else VideoSlot()
    if kind not in _IMAGE_TYPES:
        raise RowError("unsupported_part", f"turn {number} has a part of type {kind!r:.40}: not text, image or video")
    image, encoded = _first(part, *_IMAGE_KEYS), part.get("base64")
    if isinstance(source := (image if isinstance(image, dict) else part).get("source"), dict):  # Anthropic, Bedrock
        image, encoded = source, source.get("data")
    if isinstance(encoded, str) and encoded and not encoded.startswith("data:"):
        return from_base64(encoded)
    return picture_in(encoded or image, root) or ImageSlot()


def _blob(blob: dict[str, Any], number: int, root: str) -> Media:
    kind, data = str(_first(blob, "mime_type", "mimeType") or "image/"), blob.get("data")
    if not kind.startswith(("image/", "video/", "application/pdf")):
        raise RowError("unsupported_part", f"turn {number} has a part of type {kind!r:.40}: not text, image or video")
    picture = from_base64(data) if isinstance(data, str) else picture_in(_first(blob, "file_uri", "fileUri"), root)
    if not picture:
        raise _bad(f"turn {number} has a part with neither data nor an address")
    return as_clip(picture) if kind.startswith("video/") else picture


def _is_filled(value: Any) -> bool:
    return any(value.values()) if isinstance(value, dict) else bool(value)


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _bad(message: str) -> RowError:
    return RowError("bad_chat", message)
