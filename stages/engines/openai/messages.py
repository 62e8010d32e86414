"""The engine's CPU half: a conversation as chat-completions messages, with its images as data URIs."""

import base64
import io
from collections.abc import Hashable
from typing import Any

from stages.core.cache import SizedCache
from stages.core.conversation import Text, wrapped_tool
from stages.core.errors import RowError
from stages.core.generation import GenerationOptions
from stages.core.record import Media, Record
from stages.core.request import Request
from stages.core.units import MIB
from stages.media.pan_and_scan import BEFORE_CROPS, BEFORE_IMAGE
from stages.media.views import View, views_of

_CACHE_BYTES = 64 * MIB
_AS_THEY_ARE = {"JPEG": "jpeg", "MPO": "jpeg", "PNG": "png"}
_MOST_LOSSLESS_PIXELS = 4_000_000  # a larger photo, as PNG, is more than many servers take


class Messages:
    name = "preprocess"

    def __init__(self, generation: GenerationOptions) -> None:
        self._generation = generation
        self._recent: SizedCache[Hashable, str] = SizedCache(_CACHE_BYTES, len)

    def __call__(self, record: Record) -> None:
        options, chat = record.generation or self._generation, record.messages
        if options.top_k or options.repetition_penalty:  # from a line of a Batch file
            raise RowError("bad_request", "the openai engine cannot honour this row's top_k or repetition_penalty")
        if chat[-1].role == "assistant":
            if chat[-1].text.strip():
                raise RowError("bad_chat", "the openai engine cannot continue a last assistant turn")
            chat = chat[:-1]
        pictures, messages, lines = iter(record.images), [], []
        for message in chat:
            parts = [
                made
                for part in message.parts
                for made in ([_text(part.text)] if isinstance(part, Text) else self._images(next(pictures)))
            ]
            lines.append(f"{message.role}: " + "".join(part.get("text", "<image>") for part in parts))
            one_text = len(parts) == 1 and "text" in parts[0]  # the form that every server takes in every role
            messages.append({"role": message.role, "content": parts[0]["text"] if one_text else parts})
            messages[-1] |= {"reasoning_content": message.reasoning} if message.reasoning else {}
        record.prompt = "\n".join(lines)
        record.request = Request(record.id, [], options, payload=messages, tools=list(map(wrapped_tool, record.tools)))

    def _images(self, picture: Media) -> list[dict[str, Any]]:
        whole, *crops = ({"type": "image_url", "image_url": {"url": self._uri(view)}} for view in views_of([picture]))
        return [_text(BEFORE_IMAGE), whole, _text(BEFORE_CROPS), *crops] if crops else [whole]

    def _uri(self, view: View) -> str:
        if (uri := self._recent.get(view.key)) is None:
            kind, data = _encoded(view)
            uri = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
            self._recent.put(view.key, uri)
        return uri


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _encoded(view: View) -> tuple[str, bytes]:
    pixels = view.pixels()
    if pixels.format in _AS_THEY_ARE and view.picture.data:
        return _AS_THEY_ARE[pixels.format], view.picture.data
    kind = "png" if pixels.width * pixels.height <= _MOST_LOSSLESS_PIXELS else "jpeg"
    pixels = pixels.copy()
    pixels.info = {}  # or a colour profile or a transparent colour would act on them a second time
    pixels.save(stream := io.BytesIO(), kind, compress_level=1, quality=95, subsampling=0)
    return kind, stream.getvalue()
