"""A chat in our own types. Every input format is brought to these before a template sees it."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Span(NamedTuple):
    text: str
    trusted: bool = False  # written in the config, so it may hold control tokens


@dataclass(frozen=True)
class Text:
    spans: tuple[Span, ...]

    @classmethod
    def of(cls, text: str) -> "Text":
        return cls((Span(text),))

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)


@dataclass(frozen=True)
class ImagePart:
    """The place of an image. The n-th one in a chat stands for the record's n-th image."""

    kind = "image"


@dataclass(frozen=True)
class VideoPart:
    """Likewise, of a clip."""

    kind = "video"


Part = Text | ImagePart | VideoPart


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    reasoning: str = ""  # of an earlier reply

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))


def wrapped_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """As OpenAI has it. ShareGPT keeps the function's schema alone."""
    return tool if "function" in tool else {"type": "function", "function": tool}


def count_images(messages: list[Message]) -> int:
    return sum(isinstance(part, ImagePart) for message in messages for part in message.parts)
