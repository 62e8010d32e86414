"""Reads chosen frames of a clip, as a player shows them, by seeking to each. It never holds the clip itself."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from stages.core.errors import RowError, first_line
from stages.core.options import Options
from stages.core.record import Media
from stages.core.request import Array
from stages.io.address import locate, redact, redact_address
from stages.media.clips.display import Decoded, Display, with_neighbours
from stages.media.clips.timeline import Timeline, read_timeline

# Not all that FFmpeg knows: a playlist would make it open other files and addresses.
_OPENING = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif", "protocol_whitelist": "none"}
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own leave out a WebM's alpha


class VideoOptions(Options):
    num_frames: int | None = Field(None, ge=1)
    fps: float | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _one_way_to_count(self) -> "VideoOptions":
        if self.num_frames and self.fps:
            raise ValueError("num_frames and fps cannot go together")
        return self


class ClipFacts(NamedTuple):
    """Of the clip at a constant rate, which is what those who choose frames by their numbers take it to have."""

    timeline: Timeline
    width: int  # as it is shown
    height: int

    def indices_at(self, times: list[float]) -> list[int]:
        return list(map(int, self.timeline.ticks_at(times)))

    @property
    def frames(self) -> int:
        return self.timeline.ticks

    @property
    def fps(self) -> float:
        return self.timeline.fps

    @property
    def duration(self) -> float:
        return self.frames / self.fps


def read_frames(clip: Media, choose: Callable[[ClipFacts], Sequence[int]], max_pixels: int) -> Array:
    """[frames, height, width, 3]. Also notes the clip's size, its duration and the frames' times in `clip`."""
    with _opened(clip) as container:
        timeline = read_timeline(container, stream := _main_stream(container))
        if not (first := next(_decode_from(container, stream, None), None)):
            raise RowError("broken_video", "it has no frames")
        display = Display(stream, first)
        chosen = choose(facts := ClipFacts(timeline, display.width, display.height))
        if len(chosen) * facts.width * facts.height > max_pixels:
            size = f"{len(chosen):,} frames of {facts.width}x{facts.height}"
            raise RowError("too_large", f"{size} are over {max_pixels:,} pixels: lower video.num_frames or video.fps")
        indices = timeline.frames_at(ticks := np.asarray(chosen, np.int64))
        frames = np.empty((len(indices), facts.height, facts.width, 3), np.uint8)
        for index, decoded in _decoded(container, stream, timeline, np.unique(indices).tolist()):
            frames[indices == index] = display(decoded)
    clip.width, clip.height, clip.duration = facts.width, facts.height, facts.duration
    clip.times = timeline.times_at(ticks).tolist()
    return frames


def _main_stream(container: Any) -> Any:
    from av.stream import Disposition

    previews = Disposition.attached_pic | Disposition.timed_thumbnails
    if not (streams := [stream for stream in container.streams.video if not stream.disposition & previews]):
        raise RowError("broken_video", "it has no video stream" + ", only cover art" * bool(container.streams.video))
    if not (streams := [stream for stream in streams if stream.codec_context]):
        raise RowError("unsupported_video", "there is no decoder for its codec: convert it to H.264")
    # A still that leads the file can be marked as the default, and a small copy can come before the clip itself.
    return max(streams, key=lambda s: (s.frames != 1, bool(s.disposition & Disposition.default), s.width * s.height))


def _decode_from(container: Any, stream: Any, stamp: int | None) -> Iterator[Any]:
    import av

    container.seek(stamp or 0, stream=None if stamp is None else stream)
    decoder = stream.codec_context
    if decoder.name in _ALPHA_DECODERS and "1" in map(stream.metadata.get, ("alpha_mode", "ALPHA_MODE")):
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    for packet in container.demux(stream):
        yield from decoder.decode(packet)


def _decoded(container: Any, stream: Any, timeline: Timeline, wanted: list[int]) -> Iterator[tuple[int, Decoded]]:
    stamps, keys = timeline.stamps, timeline.keys
    frames, at = with_neighbours(_decode_from(container, stream, None)), -1
    for index in wanted:
        earlier = keys[keys <= stamps[index]]
        if len(earlier) > 1 and earlier[-2] > stamps[max(at, 0)]:  # one key sooner, as some formats seek past the mark
            frames = with_neighbours(_decode_from(container, stream, int(earlier[-2])))
        for decoded in frames:
            stamp = decoded.frame.pts
            at = int(np.searchsorted(stamps, stamp)) if len(keys) and stamp is not None else at + 1
            if at >= index:
                break
        if at != index or decoded.frame.is_corrupt:
            raise RowError("broken_video", f"the clip is damaged: its frame {index:,} cannot be decoded")
        yield index, decoded


@contextmanager
def _opened(clip: Media) -> Iterator[Any]:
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
