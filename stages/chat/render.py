"""Makes the prompt of a conversation, with the checkpoint's own template."""

from collections.abc import Sequence
from typing import Any, Protocol

from stages.core.conversation import ImagePart, Message, Part, Span, Text, count_images
from stages.core.errors import RowError, UsageError
from stages.core.meter import Meter
from stages.core.record import Record

_PRINTED_LIST = "[{'type': '"


class Template(Protocol):
    marker: str  # what stands for one image in a prompt
    shows_images: bool

    def chat(self, messages: list[Message], tools: Sequence[dict[str, Any]] = ()) -> str: ...

    def text(self, part: Text) -> str: ...

    def plain(self, prompt: str) -> str:
        """The prompt without what `text` put in to escape control tokens."""


class Render:
    name = "render"

    def __init__(self, template: Template, meter: Meter) -> None:
        self._meter = meter
        self._template = template

    def __call__(self, record: Record) -> None:
        marker = self._template.marker
        if record.raw:
            parts = [piece for part in record.messages[0].parts for piece in split_at(marker, part)]
            record.messages = [Message("user", tuple(parts))]
            record.prompt = "".join(self._template.text(part) if isinstance(part, Text) else marker for part in parts)
        else:
            if record.images and not self._template.shows_images:
                raise UsageError(
                    "this checkpoint's chat template dropped the images: it has no place for any; use prompt.raw"
                )
            record.prompt = self._template.chat(record.messages, record.tools)
            self._note_dropped_text(record)
            if (last := record.messages[-1]).role == "assistant":
                trimmed = record.prompt == record.prompt.rstrip()
                record.reply_start = last.text.rstrip() if trimmed else last.text
        markers = record.prompt.count(marker)
        if markers != len(record.images):
            dropped = markers < count_images(record.messages)
            cause = "the chat template dropped images" if dropped else f"write {marker} once for each image"
            raise RowError(
                "image_count", f"the prompt has {markers} image marker(s) for {len(record.images)} image(s): {cause}"
            )

    def _note_dropped_text(self, record: Record) -> None:
        """Not an error, since a template may do it on purpose, as with the reasoning in earlier turns."""
        prompt = self._template.plain(record.prompt)
        if _PRINTED_LIST in prompt and not any(_PRINTED_LIST in message.text for message in record.messages):
            self._meter.notice("The chat template printed a turn's parts as a Python list, and not as their text.")
        if record.tools and record.prompt == self._template.chat(record.messages):
            self._meter.notice("The chat template has no place for tools, so the model does not see the tools column.")
        for message in record.messages:
            if any(isinstance(part, Text) and part.text.strip() not in prompt for part in message.parts):
                self._meter.notice(f"The chat template dropped or changed text of a {message.role} turn.")


def split_at(marker: str, part: Part) -> list[Part]:
    """The part, with each marker that the config wrote made into an image part."""
    if not isinstance(part, Text):
        return [part]
    runs: list[list[Span]] = [[]]
    for span in part.spans:
        first, *rest = span.text.split(marker) if span.trusted else [span.text]
        runs[-1].append(Span(first, span.trusted))
        runs += [[Span(text, True)] for text in rest]
    pieces: list[Part] = [piece for run in runs for piece in (ImagePart(), Text(tuple(run)))]
    return [piece for piece in pieces[1:] if not isinstance(piece, Text) or piece.text]
