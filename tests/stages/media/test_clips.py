"""A clip gives what a player shows. The right values follow from how each clip is built."""

import io
import random
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
from av.stream import Disposition
from transformers import Qwen3VLVideoProcessor

from stages.core.conversation import Message, VideoPart
from stages.core.errors import RowError
from stages.core.meter import Meter
from stages.core.record import Media, Record
from stages.engines.transformers.preprocess.videos import VideoProcessing
from stages.media.frames import FramesAsImages
from stages.media.video import VideoOptions, read_frames

RED, BLUE = (200, 30, 30), (30, 30, 200)


def flat(colour, size=(64, 48)):
    return np.full((size[1], size[0], np.size(colour) if np.ndim(colour) else 3), colour, np.uint8)


def track(file, frames, codec="libx264", options=None, **context):
    stream = file.add_stream(codec, 30, options=options or {})
    stream.height, stream.width = frames[0].shape[:2]
    for name, value in context.items():
        setattr(stream.codec_context, name, value)
    return stream


def fill(file, stream, frames, ticks=None, **conversion):
    """`ticks` are the frames' times, in thirtieths of a second."""
    for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
        frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
        frame = frame.reformat(format=stream.pix_fmt, **conversion) if conversion else frame
        frame.pts, frame.time_base = tick, Fraction(1, 30)
        file.mux(stream.encode(frame))
    file.mux(stream.encode())


def clip(frames, kind="mp4", codec="libx264", ticks=None, conversion=None, **settings):
    with av.open(data := io.BytesIO(), "w", kind) as file:
        fill(file, track(file, frames, codec, **settings), frames, ticks, **conversion or {})
    return data.getvalue()


def shown(data, wanted=(0,)):
    return read_frames(Media(data=data), lambda _: wanted, 10**9).astype(int)


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        ("mp4", "libx264"),
        ("matroska", "libx264"),
        ("webm", "libvpx"),
        ("avi", "mpeg4"),
        ("mpegts", "libx264"),
        ("flv", "flv"),
        ("asf", "wmv2"),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_frames_are_spread_over_time_and_each_is_the_one_then_on_screen(kind, codec, seed):
    ticks = [*range(20), *sorted(random.Random(seed).sample(range(20, 590), 8)), 598, 599]
    data = clip([flat(8 * number) for number in range(30)], kind, codec, ticks, gop_size=4, max_b_frames=0)
    record = Record("row", messages=[Message("user", (VideoPart(),))], videos=[Media(data=data)])
    FramesAsImages(VideoOptions(), 10**9, Meter())(record)
    times = record.videos[0].times
    assert times == pytest.approx(np.arange(1.25, 20, 2.5), abs=0.1)
    on_screen = [sum(tick <= round(30 * time) for tick in ticks) - 1 for time in times]
    assert [round(np.mean(image.pixels) / 8) for image in record.images] == on_screen
    again = read_frames(Media(data=data), lambda facts: facts.indices_at(times), 10**9)  # as the report does
    assert np.array_equal(again, [image.pixels for image in record.images])


def test_two_recordings_joined_end_to_end_play_one_after_the_other():
    joined = Media(data=b"".join(clip([flat(colour)] * 15, "mpegts") for colour in (RED, BLUE)))
    frames = read_frames(joined, lambda _: [7, 22], 10**9)
    assert (frames[:, 0, 0], joined.duration) == (pytest.approx(np.array([RED, BLUE]), abs=4), pytest.approx(1))


@pytest.mark.parametrize("kind", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize(("shape", "size"), [(Fraction(32, 27), (853, 480)), (Fraction(8, 9), (720, 540))])
def test_pixels_are_made_square(kind, shape, size):
    assert shown(clip([flat(RED, (720, 480))] * 5, kind, sample_aspect_ratio=shape)).shape[2:0:-1] == size


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_clip_is_stretched_and_then_turned_and_mirrored(turns, mirrored):
    (pixels := flat(BLUE))[:16, :16] = RED
    with av.open(data := io.BytesIO(), "w", "mp4") as file:
        stream = track(file, [pixels], sample_aspect_ratio=Fraction(2))
        stream.set_display_rotation(90 * turns, hflip=mirrored)
        fill(file, stream, [pixels])
    expected = np.rot90(pixels.repeat(2, axis=1), turns)[:, :: -1 if mirrored else 1]
    assert np.abs(shown(data.getvalue())[0] - expected).mean() < 5


def test_a_frame_of_another_shape_is_fitted_between_bars():
    data = b"".join(clip([flat(RED, size)] * 3, "mpegts") for size in ((64, 32), (32, 32)))
    assert shown(data, [4])[0, 16, [8, 32, 56]] == pytest.approx(np.array([(0, 0, 0), RED, (0, 0, 0)]), abs=4)


@pytest.mark.parametrize(("matrix", "tag"), [("ITU601", 6), ("ITU709", 1), ("BT2020", 9)])
@pytest.mark.parametrize("levels", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
def test_the_colour_matrix_and_range_are_heeded(matrix, tag, levels, codec):
    conversion = {"dst_colorspace": matrix, "dst_color_range": levels}
    data = clip([flat(RED)], codec=codec, conversion=conversion, colorspace=tag, color_range=levels)
    assert np.abs(shown(data) - RED).max() <= 4


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_is_tone_mapped(transfer):
    """By ITU-R BT.2408, white stands at 58% in PQ and at 75% in HLG."""
    frames = [flat({16: 148, 18: 191}[transfer]), flat(97)]
    white, card = shown(clip(frames, pix_fmt="yuv420p10le", color_primaries=9, color_trc=transfer), [0, 1])
    assert (white.min() > 215, card.mean()) == (True, pytest.approx(100, abs=4))


@pytest.mark.parametrize(("kind", "codec", "pixels"), [("webm", "libvpx-vp9", "yuva420p"), ("mov", "qtrle", "argb")])
def test_transparency_is_laid_on_white(kind, codec, pixels):
    data = clip([flat((0, 0, 0, 0)), flat((*RED, 255))], kind, codec, pix_fmt=pixels)
    assert shown(data, [0, 1])[:, 0, 0] == pytest.approx(np.array([(255, 255, 255), RED]), abs=4)


def test_what_moves_in_an_interlaced_clip_has_no_comb():
    frames = [flat(0, (128, 64)) for _ in range(5)]
    for field in range(10):
        frames[field // 2][field % 2 :: 2, 12 * field : 12 * field + 8] = 255
    data = clip(frames, options={"x264-params": "tff=1", "crf": "1"})
    assert np.abs(np.diff(shown(data, [0, 2, 4])[:, 4:-4], axis=1)).max() < 30


@pytest.mark.parametrize("other", [[flat(BLUE, (128, 96))], [flat(BLUE, (32, 24))] * 5], ids=["still", "small copy"])
def test_a_preview_track_is_passed_over(other):
    with av.open(data := io.BytesIO(), "w", "mp4") as file:
        tracks = [(track(file, frames), frames) for frames in (other, [flat(RED)] * 5)]
        for stream, _ in tracks:
            stream.disposition = Disposition.default
        for stream, frames in tracks:
            fill(file, stream, frames)
    assert np.abs(shown(data.getvalue()) - flat(RED)).max() <= 4


def test_cover_art_is_no_clip():
    with av.open(data := io.BytesIO(), "w", "mp4") as file:
        sound, cover = file.add_stream("aac", 8000), track(file, [flat(RED)], "png", pix_fmt="rgb24")
        cover.disposition = Disposition.attached_pic
        fill(file, cover, [flat(RED)])
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        file.mux([*sound.encode(silence), *sound.encode()])
    with pytest.raises(RowError, match="only cover art"):
        shown(data.getvalue())


def test_a_clip_that_cannot_be_shown_says_why():
    hevc = clip([flat(RED)] * 5, codec="libx265", options={"x265-params": "log-level=none"})
    for tag, cause in ((b"dvhe", "Dolby Vision"), (b"zzzz", "no decoder")):
        with pytest.raises(RowError, match=cause):
            shown(hevc.replace(b"hev1", tag))


def test_a_models_own_processor_also_spreads_its_frames_over_time():
    data = clip([flat(0)] * 61 + [flat(255)] * 6, ticks=[*range(60), *range(60, 601, 90)], max_b_frames=0)
    sample = partial(Qwen3VLVideoProcessor().sample_frames, fps=1)
    frames, told = VideoProcessing(None, VideoOptions(), 10**9)._read(Media(data=data), sample)
    assert told.timestamps == pytest.approx(np.linspace(0, 20, 20), abs=0.05)
    assert (frames.mean((1, 2, 3)) > 128).tolist() == [time >= 5 for time in told.timestamps]
