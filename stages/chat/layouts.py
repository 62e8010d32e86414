"""Reads a row's own chat, in the shapes that transformers, OpenAI, LLaVA and ShareGPT give it."""

from contextlib import suppress
from typing import Any

from stages.chat.cells import structured
from stages.chat.image_placement import Break, ImageSlot, Item, Turn, UnplacedChat, VideoSlot
from stages.chat.image_references import as_clip, from_base64, picture_in
from stages.core.conversation import Span
from stages.core.errors import RowError

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_VIDEO_TYPES = ("video", "video_url", "input_video")
_VIDEO_KEYS = ("video", "url", "path", "video_url")
_IMAGE_KEYS = ("image", "url", "path", "image_url")


def parse_chat(cell: Any, root: str) -> UnplacedChat:
    with suppress(ValueError):
        cell = structured(cell)
    if isinstance(cell, str):
        raise _bad("the chat is text that is not JSON; for a plain question, use prompt.user")
    if not isinstance(cell, list) or not cell:
        raise _bad("the chat must be a list of one or more turns")
    return UnplacedChat([_turn(turn, number, root) for number, turn in enumerate(cell, 1)])


def ends_with_assistant(cell: Any) -> bool:
    if not isinstance(cell, list) or not cell or not isinstance(cell[-1], dict):
        return False
    role = str(_first(cell[-1], "role", "from")).lower()
    return _ROLES.get(role, role) == "assistant"


def _turn(turn: Any, number: int, root: str) -> Turn:
    if not isinstance(turn, dict):
        raise _bad(f"turn {number} is not an object with a role and content")
    role, content = _first(turn, "role", "from"), _first(turn, "content", "value")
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
    if isinstance(content, str):
        return Turn(role, [Span(content)], reasoning=reasoning)
    if not isinstance(content, list) or not content:
        raise _bad(f"turn {number} needs a `content` or `value` that is text or a list of parts")
    items = [item for part in content for item in (_part(part, number, root), Break())]
    return Turn(role, items, may_hold_markers=False, reasoning=reasoning)


def _part(part: Any, number: int, root: str) -> Item:
    if isinstance(part, str):
        return Span(part)
    if not isinstance(part, dict):
        raise _bad(f"turn {number} has a part that is neither text nor an object")
    # Arrow gives every part every key, so null means absent.
    text, image, encoded = part.get("text"), _first(part, *_IMAGE_KEYS), part.get("base64")
    kind = part.get("type") or ("text" if text is not None else "image" if image or encoded else None)
    kind = kind or ("video" if part.get("video") else None)
    if kind in _TEXT_TYPES:
        if not isinstance(text, str):
            raise _bad(f"turn {number} has a text part with no text")
        return Span(text)
    if kind in _VIDEO_TYPES:
        if isinstance(source := _first(part, *_VIDEO_KEYS), list):
            raise RowError("unsupported_part", f"turn {number} has a video as a list of frames; give them as images")
        return as_clip(clip) if (clip := picture_in(source, root)) else VideoSlot()
    if kind not in _IMAGE_TYPES:
        raise RowError("unsupported_part", f"turn {number} has a part of type {kind!r:.40}: not text, image or video")
    if isinstance(encoded, str) and encoded and not encoded.startswith("data:"):
        return from_base64(encoded)
    return picture_in(encoded or image, root) or ImageSlot()


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _bad(message: str) -> RowError:
    return RowError("bad_chat", message)
