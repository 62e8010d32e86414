"""A chat whose images are still being put in their places."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from stages.core.conversation import ImagePart, Message, Part, Span, Text
from stages.core.errors import RowError
from stages.core.record import Picture

# LLaVA's data joins a marker to its text with a line break. That belongs to the marker: each template adds its own.
_MARKER = re.compile(r"\n<image>\Z|<image>\n?")
_BARE_MARKER = re.compile("<image>")
_NUMBERED_MARKER = re.compile(r"<image[ _](\d{1,4})>")


@dataclass(frozen=True)
class ImageSlot:
    """An image part that waits for its image."""


@dataclass(frozen=True)
class Break:
    """Keeps two text parts apart."""


Item = Span | Picture | ImageSlot | Break


@dataclass
class Turn:
    role: str
    items: list[Item]
    may_hold_markers: bool = True


@dataclass
class UnplacedChat:
    turns: list[Turn]

    def place_numbered(self, pictures: dict[int, Picture]) -> None:
        """Puts images where `<image 1>` and its like stand."""
        for turn in self.turns if pictures else []:
            turn.items = list(_cut(turn.items, _NUMBERED_MARKER, lambda marker: pictures.get(int(marker[1])), False))

    def open_markers(self, count: int, *, trusted_only: bool) -> None:
        """Turns `<image>` markers into gaps, provided that there are exactly `count` of them."""
        marker = _BARE_MARKER if trusted_only else _MARKER  # the config's own prompt is kept to the letter
        if count and self.markers(trusted_only=trusted_only) == count:
            for turn in self.turns:
                if turn.may_hold_markers:
                    turn.items = list(_cut(turn.items, marker, lambda _: ImageSlot(), trusted_only))

    def markers(self, *, trusted_only: bool) -> int:
        return sum(
            item.text.count("<image>")
            for turn in self.turns
            for item in turn.items
            if turn.may_hold_markers and isinstance(item, Span) and (item.trusted or not trusted_only)
        )

    @property
    def gaps(self) -> int:
        return sum(isinstance(item, ImageSlot) for turn in self.turns for item in turn.items)

    def fill(self, pictures: list[Picture]) -> tuple[list[Message], list[Picture]]:
        """The finished chat, and its images in order."""
        if self.gaps != len(pictures):
            markers = self.markers(trusted_only=False)
            places = f"{self.gaps} image part(s) to fill" + (f" and {markers} <image> marker(s)" if markers else "")
            raise RowError("image_count", f"the chat has {places}, but the row has {len(pictures)} image(s)")
        waiting = iter(pictures)
        messages, placed = [], []
        for turn in self.turns:
            parts: list[Part] = []
            for is_text, items in groupby(turn.items, lambda item: isinstance(item, Span)):
                if is_text:
                    parts.append(Text(tuple(item for item in items if isinstance(item, Span))))
                    continue
                for item in items:
                    if not isinstance(item, Break):
                        parts.append(ImagePart())
                        placed.append(replace(item if isinstance(item, Picture) else next(waiting)))
            messages.append(Message(turn.role, tuple(parts)))
        return messages, placed


def _cut(
    items: list[Item], marker: re.Pattern[str], filling: Callable[[re.Match[str]], Item | None], trusted_only: bool
) -> Iterator[Item]:
    for item in items:
        if not isinstance(item, Span) or (trusted_only and not item.trusted):
            yield item
            continue
        start = 0
        for match in marker.finditer(item.text):
            if (image := filling(match)) is not None:
                if match.start() > start:
                    yield Span(item.text[start : match.start()], item.trusted)
                yield image
                start = match.end()
        if start < len(item.text) or start == 0:
            yield Span(item.text[start:], item.trusted)
