"""Decoding, on images that each test makes."""

import hashlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from pipeline.actors import apply
from stages.decode import Decode, DecodeOptions
from stages.meter import Meter
from stages.record import Picture, Record
from tests.chats import encoded, picture

PHOTO = picture(3, (48, 32))


def decode(data, **options):
    """The pixels as an array, or the failure."""
    record = Record("row", images=[Picture(data=data, sha256=hashlib.sha256(data).hexdigest())])
    apply([Decode(DecodeOptions(**options))], record, Meter())
    if record.failure:
        return record.failure
    (image,) = record.images
    assert (image.pixels.mode, image.pixels.size) == ("RGB", (image.width, image.height))
    return np.asarray(image.pixels).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    tagged = PHOTO.copy()
    tagged.info["exif"] = exif.tobytes()
    expected = np.asarray(ImageOps.exif_transpose(tagged))
    pixels = decode(encoded(PHOTO, kind, exif=exif, **{} if kind == "TIFF" else {"quality": 100}))
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected).mean() < 8


@pytest.mark.parametrize(
    ("mode", "values", "options", "expected"),
    [
        ("RGBA", [(0, 0, 0, 0), (255, 0, 0, 128)], {}, [(255, 255, 255), (255, 127, 127)]),
        ("LA", [(0, 0), (10, 255)], {}, [(255, 255, 255), (10, 10, 10)]),
        ("RGB", [(1, 2, 3), (1, 2, 4)], {"transparency": (1, 2, 3)}, [(255, 255, 255), (1, 2, 4)]),
        ("L", [7, 8], {"transparency": 7}, [(255, 255, 255), (8, 8, 8)]),
        ("P", [0, 1], {"transparency": 0}, [(255, 255, 255), (0, 9, 0)]),
    ],
)
def test_transparency_is_laid_on_white(mode, values, options, expected):
    image = Image.new(mode, (2, 1))
    if mode == "P":
        image.putpalette([9, 0, 0, 0, 9, 0])
    image.putdata(values)
    assert decode(encoded(image, **options)).tolist() == [[list(pixel) for pixel in expected]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"<!doctype html><title>Gone</title>", "HTML"),
        (encoded(picture(1, (400, 300)), "JPEG")[:-2000], "damaged"),
        (encoded(PHOTO)[:-200], "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
    ],
    ids=["empty", "html", "truncated jpeg", "truncated png", "postscript"],
)
def test_what_is_no_whole_image_fails_its_row(data, message):
    assert message in decode(data).message
