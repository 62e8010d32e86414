"""A chat whose images are still being put in their places."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from stages.core.conversation import ImagePart, Message, Part, Span, Text, VideoPart
from stages.core.errors import RowError
from stages.core.record import Media

# LLaVA's data joins a marker to its text with a line break. That belongs to the marker: each template adds its own.
_MARKER = re.compile(r"\n<image>\Z|<image>\n?")
_VIDEO_MARKER = re.compile(r"\n<video>\Z|<video>\n?")
_BARE_VIDEO_MARKER = re.compile("<video>")
_BARE_MARKER = re.compile("<image>")
_NUMBERED_MARKER = re.compile(r"<image[ _](\d{1,4})>")


@dataclass(frozen=True)
class ImageSlot:
    """An image part that waits for its image."""


@dataclass(frozen=True)
class VideoSlot:
    """A video part that waits for its clip."""


@dataclass(frozen=True)
class Break:
    """Keeps two text parts apart."""


Item = Span | Media | ImageSlot | VideoSlot | Break


@dataclass
class Turn:
    role: str
    items: list[Item]
    may_hold_markers: bool = True
    reasoning: str = ""

    def place_own(self, media: list[Media], is_video: bool) -> None:
        """At the turn's bare parts or markers, if it has one for each, and else before its text."""
        if not media:
            return
        slot, marker = (VideoSlot(), _VIDEO_MARKER) if is_video else (ImageSlot(), _MARKER)
        items = list(_cut(self.items, marker, lambda _: slot, False)) if self.may_hold_markers else self.items
        if items.count(slot) == len(media):
            waiting = iter(media)
            self.items = [next(waiting) if item == slot else item for item in items]
        else:
            self.items = [*media, *(item for item in self.items if item != Span(""))]


@dataclass
class UnplacedChat:
    turns: list[Turn]

    def place_numbered(self, pictures: dict[int, Media]) -> None:
        """Puts images where `<image 1>` and its like stand."""
        for turn in self.turns if pictures else []:
            turn.items = list(_cut(turn.items, _NUMBERED_MARKER, lambda marker: pictures.get(int(marker[1])), False))

    def place_clips(self, clips: list[Media], *, from_config: bool, has_images: bool) -> None:
        """At bare video parts, or `<video>` markers. With no images, `<image>` marks a clip too, as in LLaVA's data."""
        markers = [_BARE_VIDEO_MARKER, _BARE_MARKER] if from_config else [_VIDEO_MARKER, _MARKER]
        for marker in markers[: 1 if has_images else 2] if clips else []:
            if not self._count(VideoSlot):
                for turn in (turn for turn in self.turns if turn.may_hold_markers):
                    turn.items = list(_cut(turn.items, marker, lambda _: VideoSlot(), from_config))
        if from_config and not self._count(VideoSlot):
            next(turn for turn in self.turns if turn.role == "user").items[:0] = [VideoSlot()] * len(clips)
        if (places := self._count(VideoSlot)) != len(clips):
            message = f"the chat has {places} video part(s) or <video> marker(s), but the row has {len(clips)} clip(s)"
            raise RowError("video_count", message)
        waiting = iter(clips)
        for turn in self.turns if clips else []:
            turn.items = [next(waiting) if isinstance(item, VideoSlot) else item for item in turn.items]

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
        return self._count(ImageSlot)

    def _count(self, kind: type) -> int:
        return sum(isinstance(item, kind) for turn in self.turns for item in turn.items)

    def fill(self, pictures: list[Media]) -> tuple[list[Message], list[Media]]:
        """The finished chat, and its images and clips in order."""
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
                        placed.append(replace(item if isinstance(item, Media) else next(waiting)))
                        parts.append(VideoPart() if placed[-1].is_video else ImagePart())
            messages.append(Message(turn.role, tuple(parts), turn.reasoning))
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
