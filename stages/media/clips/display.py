"""Turns a clip's decoded frames into what a player shows: whole, upright, in square pixels and in sRGB."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from stages.core.errors import RowError
from stages.core.request import Array
from stages.media.colours.srgb import CodePoints, from_code_points, on_white

_MOST_STRETCH = 8  # beyond this, a pixel's shape is taken for a mistake
_DOLBY_VISION_TAGS = ("dvh1", "dvhe")


class Decoded(NamedTuple):
    frame: Any
    before: Any  # its neighbours, where it has them and is interlaced
    after: Any


def with_neighbours(frames: Iterator[Any]) -> Iterator[Decoded]:
    before, frame = None, next(frames, None)
    while frame:
        after = next(frames, None) if frame.interlaced_frame else None
        yield Decoded(frame, before, after)
        before, frame = frame, after or next(frames, None)


class Display:
    """The first frame sets its size. A later one of another shape is fitted into it, between black bars."""

    def __init__(self, stream: Any, first: Any) -> None:
        if stream.codec_context.codec_tag in _DOLBY_VISION_TAGS and not from_code_points(_code_points(first)):
            raise RowError("unsupported_video", "its colours need a Dolby Vision player: convert it to HDR10 or SDR")
        shape = float(stream.sample_aspect_ratio or 1)
        self._pixel_shape = shape if 1 / _MOST_STRETCH <= shape <= _MOST_STRETCH else 1
        self._size = self._in_square_pixels(first)
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._is_transposed = abs(b) > abs(a)  # the matrix takes (x, y) to (ax + cy, bx + dy)
        self._steps = [-1 if sign < 0 else 1 for sign in ((b, c) if self._is_transposed else (d, a))]
        self.width, self.height = self._size[::-1] if self._is_transposed else self._size

    def __call__(self, decoded: Decoded) -> Array:
        frame = _deinterlaced(decoded) if decoded.frame.interlaced_frame else decoded.frame
        width, height = self._in_square_pixels(frame)
        scale = min(self._size[0] / width, self._size[1] / height)
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        size = {"width": max(1, round(width * scale)), "height": max(1, round(height * scale))}
        image = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24", **size))
        image = on_white(image, from_code_points(_code_points(frame)))
        pixels = np.asarray(image if image.size == self._size else ImageOps.pad(image, self._size))
        return (pixels.swapaxes(0, 1) if self._is_transposed else pixels)[:: self._steps[0], :: self._steps[1]]

    def _in_square_pixels(self, frame: Any) -> tuple[int, int]:
        return round(frame.width * max(1, self._pixel_shape)), round(frame.height * max(1, 1 / self._pixel_shape))


def _code_points(frame: Any) -> CodePoints:
    return CodePoints(int(frame.color_primaries), int(frame.color_trc))


def _deinterlaced(decoded: Decoded) -> Any:
    """The filter tells what moves from the frames on either side, and keeps the detail of what does not."""
    from av.filter import Graph

    frame, graph = decoded.frame, Graph()
    layout = frame.width, frame.height, frame.format.name
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    for one in (decoded.before, frame, decoded.after):
        graph.push(one if one and (one.width, one.height, one.format.name) == layout else frame)
    graph.pull()
    return graph.pull()
