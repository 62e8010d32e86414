"""Draws examples/clips/ball.mp4: a red ball that bounces across a lawn."""

import math
from pathlib import Path

import av
from PIL import Image, ImageDraw

with av.open(str(Path(__file__).with_name("clips") / "ball.mp4"), "w") as container:
    stream = container.add_stream("libx264", 12)
    stream.width, stream.height = 320, 240
    for number in range(48):
        draw = ImageDraw.Draw(frame := Image.new("RGB", (320, 240), "skyblue"))
        draw.rectangle((0, 190, 320, 240), fill="green")
        draw.circle((30 + 5.5 * number, 165 - 110 * abs(math.sin(number / 5))), 25, fill="red")
        container.mux(stream.encode(av.VideoFrame.from_image(frame)))
    container.mux(stream.encode())
