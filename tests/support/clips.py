"""Clips whose frames can be told apart."""

import av
import numpy as np


def write_clip(path, frames=50, rate=10, codec="libx264", rotation=0, size=(96, 64), **options):
    """A bar sweeps across a ground that grows brighter, and one corner is red."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate)
        (stream.width, stream.height), stream.codec_context.gop_size = size, 6
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            pixels = np.full((size[1], size[0], 3), number * 4 % 256, np.uint8)
            pixels[:, number % size[0]], pixels[:16, :16] = 255, (255, 0, 0)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def all_frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
