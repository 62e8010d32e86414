"""For a model that takes no video: shows it each clip as a run of images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from stages.core.conversation import ImagePart, Part, VideoPart
from stages.core.meter import Meter
from stages.core.record import Media, Record
from stages.media.video import ClipFacts, VideoOptions, read_frames

_FRAMES = 8


class FramesAsImages:
    name = "decode"

    def __init__(self, options: VideoOptions, max_pixels: int, meter: Meter) -> None:
        self._options = options
        self._max_pixels = max_pixels
        self._meter = meter

    def __call__(self, record: Record) -> None:
        if not record.videos:
            return
        self._meter.notice("This model or engine takes no video, so it is given each clip's frames as images.")
        images, clips, shown, messages = iter(record.images), iter(record.videos), [], []
        for message in record.messages:
            parts: list[Part] = []
            for part in message.parts:
                if isinstance(part, VideoPart):
                    shown += (frames := self._frames(next(clips)))
                    parts += [ImagePart()] * len(frames)
                else:
                    shown += [next(images)] if isinstance(part, ImagePart) else []
                    parts.append(part)
            messages.append(replace(message, parts=tuple(parts)))
        record.as_given, record.messages, record.images = (record.messages, record.images), messages, shown

    def _frames(self, clip: Media) -> list[Media]:
        frames = read_frames(clip, self._evenly, self._max_pixels)
        made_with = repr((self._options, self._max_pixels))
        return [
            Media(sha256=f"{clip.sha256}@{time}", pixels=Image.fromarray(frame), made_with=made_with, times=[time])
            for frame, time in zip(frames, clip.times, strict=True)
        ]

    def _evenly(self, clip: ClipFacts) -> Sequence[int]:
        """The middle frames of equal stretches."""
        fps, count = self._options.fps, self._options.num_frames or _FRAMES
        count = min(max(1, round(clip.duration * fps)) if fps else count, clip.frames)
        return ((np.arange(count) + 0.5) * clip.frames / count).astype(int).tolist()
