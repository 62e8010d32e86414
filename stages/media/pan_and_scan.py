"""Gemma 3's pan and scan, for any model: a long image is also shown as a strip of crops."""

import math

from pydantic import Field

from stages.core.options import Options
from stages.core.record import Box, Record

BEFORE_IMAGE, BEFORE_CROPS = "Here is the original image ", " and here are some crops to help you see better "


class PanAndScanOptions(Options):
    enabled: bool = False
    min_crop_size: int = Field(256, ge=1)
    max_num_crops: int = Field(4, ge=1)
    min_ratio_to_activate: float = Field(1.2, ge=1)


class PanAndScan:
    name = "pan_and_scan"

    def __init__(self, options: PanAndScanOptions) -> None:
        self._options = options

    def __call__(self, record: Record) -> None:
        if self._options.enabled:
            for picture in (one for one in record.images if not one.times):  # a clip's frames stay whole
                picture.crops = crop_boxes(picture.width, picture.height, self._options)


def crop_boxes(width: int, height: int, options: PanAndScanOptions) -> list[Box]:
    long, short = max(width, height), min(width, height)
    if long / short < options.min_ratio_to_activate:
        return []
    count = min(math.floor(long / short + 0.5), long // options.min_crop_size)
    count = min(max(count, 2), options.max_num_crops)
    step = math.ceil(long / count)
    if min(step, short) < options.min_crop_size:
        return []
    cuts = [(start, min(start + step, long)) for start in range(0, long, step)]
    return [(start, 0, end, height) if width >= height else (0, start, width, end) for start, end in cuts]


def announce_crops(prompt: str, marker: str, crop_counts: list[int]) -> str:
    """Gives each crop a marker of its own.

    This works on the rendered prompt, because a template may trim the spaces off text parts.
    """
    if not any(crop_counts):
        return prompt
    first, *rest = prompt.split(marker)
    return first + "".join(_wording(marker, count) + text for count, text in zip(crop_counts, rest, strict=True))


def _wording(marker: str, crops: int) -> str:
    if not crops:
        return marker
    return BEFORE_IMAGE + marker + BEFORE_CROPS + " ".join([marker] * crops)
