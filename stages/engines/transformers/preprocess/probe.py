"""A fixed image with what real ones have: smooth colour, fine detail, print and a blank margin."""

from PIL import Image, ImageDraw

PROBE_TEXT = "Describe this picture. It has 3 parts: a page of text (1), a coloured pattern (2), and a white margin."


def probe_image() -> Image.Image:
    size = (256, 256)
    pattern = Image.effect_mandelbrot(size, (-2, -1.25, 0.5, 1.25), 40)
    colours = Image.merge("RGB", [pattern, Image.linear_gradient("L"), Image.radial_gradient("L")])
    image = Image.new("RGB", (512, 512), "white")
    image.paste(colours.resize((512, 256)), (0, 0))
    lines = "\n".join(PROBE_TEXT[start:] for start in range(0, 48, 6))
    ImageDraw.Draw(image).text((24, 270), lines, fill="black", font_size=16)
    return image
