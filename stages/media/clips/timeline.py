"""When each frame of a clip is on the screen, read from its packets with no decoding."""

from array import array
from typing import Any, NamedTuple

import numpy as np

from stages.core.errors import RowError
from stages.core.request import Array

_MOST_MISSING_SECONDS = 2
_SCREEN_FPS = 30.0
_SPLICED_FORMATS = ("mpegts", "mpeg")  # whose clock may be reset, which players pass over
_LONGEST_STEP_SECONDS = 10  # of such a clock, as in FFmpeg


class Timeline(NamedTuple):
    """A clip as `ticks` frames at a constant `fps`. Where its own rate varies, a tick has the frame then on screen."""

    stamps: Array  # of every frame, in order
    keys: Array  # the stamps of the key frames; none if the clip cannot be searched by its stamps
    times: Array  # of every frame, in seconds
    fps: float
    ticks: int
    is_constant: bool

    def frames_at(self, ticks: Array) -> Array:
        return ticks if self.is_constant else np.searchsorted(self.times, (ticks + 0.5) / self.fps) - 1

    def times_at(self, ticks: Array) -> Array:
        return self.times[ticks] if self.is_constant else ticks / self.fps

    def ticks_at(self, times: list[float]) -> Array:
        ticks = np.searchsorted(self.times, times) if self.is_constant else np.round(np.multiply(times, self.fps))
        return np.minimum(ticks, self.ticks - 1).astype(np.int64)


def read_timeline(container: Any, stream: Any) -> Timeline:
    stamps, keys, last_length, timed = _index(container, stream)
    if not len(stamps) or not (rate := float(stream.average_rate or stream.guessed_rate or 0)):
        raise RowError("broken_video", "it has no frames")
    even = np.arange(len(stamps) + 1) / rate
    times = (stamps - stamps[0]) * float(stream.time_base) if timed else even[:-1]
    duration = times[-1] + (last_length * float(stream.time_base) if timed and last_length else 1 / rate)
    if np.abs(np.append(times, duration) - even).max() * rate < 1:  # no frame is as much as a frame out of place
        return Timeline(stamps, keys, times, rate, len(stamps), True)
    fps = max(_SCREEN_FPS, len(stamps) / duration)
    return Timeline(stamps, keys, times, fps, max(1, round(duration * fps)), False)


def _index(container: Any, stream: Any) -> tuple[Array, Array, int, bool]:
    """The frames' stamps, the key frames', the length of the last frame, and whether the stamps tell the time."""
    is_avi = container.format.name == "avi"  # it has only the order of decoding, with gaps for dropped frames
    stamps, keys, clock, last, packets, end, timed = array("q"), array("q"), array("q"), (-(2**63), 0), 0, 0.0, True
    for packet in container.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index and packet.size:
            packets += 1
            timed &= (stamp := packet.dts if is_avi else packet.pts) is not None
            keys.extend([stamp or 0] * packet.is_keyframe)
            clock.extend([] if packet.dts is None else [packet.dts])
            if not packet.is_discard:
                stamps.append(stamp or 0)
                last = max(last, (stamp or 0, packet.duration or 0))
    steps = np.diff(clock) * float(stream.time_base)
    if container.format.name in _SPLICED_FORMATS and ((steps < 0) | (steps > _LONGEST_STEP_SECONDS)).any():
        timed = False
    declared = (container.duration or 0) / 1e6
    if 0 < end < declared - _MOST_MISSING_SECONDS or (packets < stream.frames and end < 0.9 * declared):
        raise RowError("broken_video", f"the clip is cut short: it holds {end:.1f} of its {declared:.1f} s")
    return np.sort(stamps), np.sort(keys if timed and not is_avi else array("q")), 0 if is_avi else last[1], timed
