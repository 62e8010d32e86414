"""Makes the prompt of a conversation, with the checkpoint's own template."""

from typing import Protocol

from stages.conversation import ImagePart, Message, Part, Span, Text, count_images
from stages.errors import RowError
from stages.record import Record


class Template(Protocol):
    marker: str  # what stands for one image in a prompt

    def chat(self, messages: list[Message]) -> str: ...

    def text(self, part: Text) -> str: ...


class Render:
    name = "render"

    def __init__(self, template: Template) -> None:
        self._template = template

    def __call__(self, record: Record) -> None:
        marker = self._template.marker
        if record.raw:
            parts = [piece for part in record.messages[0].parts for piece in _split_at(marker, part)]
            record.messages = [Message("user", tuple(parts))]
            record.prompt = "".join(self._template.text(part) if isinstance(part, Text) else marker for part in parts)
        else:
            record.prompt = self._template.chat(record.messages)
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


def _split_at(marker: str, part: Part) -> list[Part]:
    """The part, with each marker that the config wrote made into an image part."""
    if isinstance(part, ImagePart):
        return [part]
    runs: list[list[Span]] = [[]]
    for span in part.spans:
        first, *rest = span.text.split(marker) if span.trusted else [span.text]
        runs[-1].append(Span(first, span.trusted))
        runs += [[Span(text, True)] for text in rest]
    pieces: list[Part] = [piece for run in runs for piece in (ImagePart(), Text(tuple(run)))]
    return [piece for piece in pieces[1:] if isinstance(piece, ImagePart) or piece.text]
