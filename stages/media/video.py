"""Reads chosen frames of a clip, upright, by seeking to each. It never holds the clip itself."""

import io
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from stages.core.errors import RowError, first_line
from stages.core.options import Options
from stages.core.record import Picture
from stages.core.request import Array
from stages.io.address import locate, redact, redact_address

# Not all that FFmpeg knows: a playlist would make it open other files and addresses.
_OPENING = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif", "protocol_whitelist": "none"}
_MOST_MISSING_SECONDS = 2


class VideoOptions(Options):
    num_frames: int | None = Field(None, ge=1)
    fps: float | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _one_way_to_count(self) -> "VideoOptions":
        if self.num_frames and self.fps:
            raise ValueError("num_frames and fps cannot go together")
        return self


class ClipFacts(NamedTuple):
    times: Array  # of every frame, in seconds
    fps: float
    width: int  # upright
    height: int

    def indices_at(self, times: list[float]) -> list[int]:
        return np.searchsorted(self.times, times).tolist()

    @property
    def frames(self) -> int:
        return len(self.times)

    @property
    def duration(self) -> float:
        return self.frames / self.fps


def read_frames(clip: Picture, choose: Callable[[ClipFacts], Sequence[int]], max_pixels: int) -> Array:
    """[frames, height, width, 3]. Also notes the clip's size, its duration and the frames' times in `clip`."""
    with _opened(clip) as container:
        if not (stream := container.streams.best("video")):
            raise RowError("broken_video", "it has no video stream")
        stamps, keys = _index(container, stream)
        container.seek(0)
        first = next(container.decode(stream), None)
        if not first or not (rate := stream.average_rate or stream.guessed_rate):
            raise RowError("broken_video", "it has no frames")
        turns = round(first.rotation / 90) % 4
        times = (stamps - stamps[0]) * float(stream.time_base) if len(keys) else np.arange(len(stamps)) / float(rate)
        facts = ClipFacts(times, float(rate), *(first.width, first.height)[:: -1 if turns % 2 else 1])
        indices = np.asarray(choose(facts), np.int64)
        if len(indices) * facts.width * facts.height > max_pixels:
            size = f"{len(indices):,} frames of {facts.width}x{facts.height}"
            raise RowError("too_large", f"{size} are over {max_pixels:,} pixels: lower video.num_frames or video.fps")
        frames = np.empty((len(indices), facts.height, facts.width, 3), np.uint8)
        for index, frame in _decoded(container, stream, stamps, keys, np.unique(indices).tolist()):
            pixels = frame.to_ndarray(format="rgb24", width=first.width, height=first.height)
            frames[indices == index] = np.rot90(pixels, turns)
    clip.width, clip.height, clip.duration = facts.width, facts.height, facts.duration
    clip.times = times[indices].tolist()
    return frames


def _index(container: Any, stream: Any) -> tuple[Array, Array]:
    """The frames' time stamps in order, and the key frames', without decoding. A clip with no stamps has no keys."""
    stamps, keys, packets, end, stamped = array("q"), array("q"), 0, 0.0, container.format.name != "avi"
    for packet in container.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index and packet.size:
            packets += 1
            stamped &= packet.pts is not None
            keys.extend([packet.pts or 0] * packet.is_keyframe)
            stamps.extend([] if packet.is_discard else [packet.pts or 0])
    declared = (container.duration or 0) / 1e6
    if 0 < end < declared - _MOST_MISSING_SECONDS or (packets < stream.frames and end < 0.9 * declared):
        raise RowError("broken_video", f"the clip is cut short: it holds {end:.1f} of its {declared:.1f} s")
    return np.sort(stamps), np.sort(keys if stamped else array("q"))


def _decoded(container: Any, stream: Any, stamps: Array, keys: Array, wanted: list[int]) -> Iterator[tuple[int, Any]]:
    container.seek(0)
    frames, at = container.decode(stream), -1
    for index in wanted:
        earlier = keys[keys <= stamps[index]]
        if len(earlier) > 1 and earlier[-2] > stamps[max(at, 0)]:  # one key sooner, as some formats seek past the mark
            container.seek(int(earlier[-2]), stream=stream)
            frames = container.decode(stream)
        for frame in frames:
            at = int(np.searchsorted(stamps, frame.pts)) if len(keys) and frame.pts is not None else at + 1
            if at >= index:
                break
        if at != index or frame.is_corrupt:
            raise RowError("broken_video", f"the clip is damaged: its frame {index:,} cannot be decoded")
        yield index, frame


@contextmanager
def _opened(clip: Picture) -> Iterator[Any]:
    import av

    name = redact_address(clip.address) if clip.address else "a clip"
    try:
        with ExitStack() as stack:
            if clip.data is None:
                store, path = locate(clip.address or "")
            source = stack.enter_context(store.open(path, "rb")) if clip.data is None else io.BytesIO(clip.data)
            yield stack.enter_context(av.open(source, "r", container_options=_OPENING, metadata_errors="ignore"))
    except RowError as error:
        raise RowError(error.kind, f"{name}: {error.message}") from None
    except av.FFmpegError as error:
        raise RowError("broken_video", f"{name}: it is damaged, or is no clip: {error.strerror}") from None
    except OSError as error:
        raise RowError("unreadable", f"{name}: {redact(first_line(error))}", retryable=True) from None
