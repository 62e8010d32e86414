"""What a model is shown of a row's images: each one whole, and then its crops."""

from collections.abc import Hashable
from dataclasses import dataclass

from PIL import Image

from stages.core.record import Box, Media


@dataclass(frozen=True)
class View:
    picture: Media
    box: Box | None = None

    @property
    def key(self) -> Hashable:
        return self.picture.key, self.box

    def pixels(self) -> Image.Image:
        assert self.picture.pixels is not None
        return self.picture.pixels.crop(self.box) if self.box else self.picture.pixels


def views_of(pictures: list[Media]) -> list[View]:
    return [View(picture, box) for picture in pictures for box in (None, *picture.crops)]
