"""Decoding, on images that each test makes."""

import struct
import sys

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw, ImageOps

from stages.core.apply import apply
from stages.core.meter import Meter
from stages.core.record import Media, Record
from stages.media.decode import Decode, DecodeOptions
from tests.support.images import decode, png
from tests.support.models.chats import encoded, picture
from tests.support.models.harness import Harness

PHOTO = picture(3, (48, 32))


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
        (b"<!doctype html><title>Gone</title><svg/>", "HTML"),
        (encoded(picture(1, (400, 300)), "JPEG")[:-2000], "damaged"),
        (encoded(PHOTO)[:-200], "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (b'<?xml version="1.0"?>\n<!-- a logo -->\n<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG"),
    ],
    ids=["empty", "html", "truncated jpeg", "truncated png", "postscript", "svg"],
)
def test_what_is_no_whole_image_fails_its_row(data, message):
    assert message in decode(data).message


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent", "greys"),
    [
        (16, 0, "8080 4040", None, [128, 64]),
        (16, 0, "8080 4040", "8080", [255, 64]),
        (4, 0, "53", "0005", [255, 51]),
        (2, 0, "60", "0001", [255, 170]),
        (1, 0, "40", "0000", [255, 255]),
        (16, 2, "2021 2021 2021 4040 4040 4040", "2021 2021 2021", [255, 64]),
        (16, 4, "0000 0000 4040 ffff", None, [255, 64]),
    ],
)
def test_every_depth_is_scaled_and_keeps_its_transparent_colour(depth, colour_type, row, transparent, greys):
    chunks = [(b"tRNS", bytes.fromhex(transparent))] if transparent else []
    assert decode(png(2, 1, depth, colour_type, [bytes.fromhex(row)], *chunks)).tolist() == [[[g] * 3 for g in greys]]


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "JPEG"), ("1", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "WEBP"), ("RGB", "AVIF"), ("P", "BMP")],
)
def test_other_modes_and_formats_give_rgb(mode, kind):
    source = PHOTO.convert(mode)
    assert np.abs(decode(encoded(source, kind)) - np.asarray(source.convert("RGB"))).mean() < 10


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame(kind):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert np.abs(decode(encoded(red, kind, save_all=True, append_images=[blue])) - (255, 0, 0)).max() < 5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "metadata", [{"exif": b"Exif\0\0II*\0\xff\xff\xff\xff junk"}, {"exif": b"Exif\0\0junk"}, {"xmp": b"<x:\xff"}]
)
def test_unreadable_metadata_does_not_spoil_good_pixels(kind, metadata):
    assert (decode(encoded(PHOTO, kind, **metadata)) == decode(encoded(PHOTO, kind))).all()


def test_heic_is_decoded_upright_with_the_extra_and_names_it_without(monkeypatch):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(PHOTO, "HEIF", exif=exif.tobytes(), quality=95)
    assert np.abs(decode(data) - np.rot90(np.asarray(PHOTO), -1)).mean() < 10
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "`heic` extra" in decode(data).message


RAMP = np.tile(np.linspace(0, 1, 256), (4, 1))


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("float32", 0, 1),
        ("float32", 0, 255),
        ("float32", -3e4, 7),
        ("uint16", 0, 255),
        ("uint16", 0, 1023),
        ("uint16", 0, 4095),
        ("uint16", 0, 65535),
        ("int32", -1000, 3000),
        ("int32", 0, 2**30),
    ],
)
def test_a_gradient_runs_from_black_to_white_whatever_range_its_samples_use(kind, low, high):
    values = (low + RAMP * (high - low) + 0.5 * ("int" in kind)).astype(kind)
    assert np.abs(decode(encoded(Image.fromarray(values), "TIFF")) - 255 * RAMP[..., None]).max() <= 1


def test_floats_from_0_to_1_are_not_stretched_and_one_that_is_no_number_is_black():
    values = np.array([[0.2, 0.4, np.nan, np.inf]], "float32")
    assert decode(encoded(Image.fromarray(values), "TIFF"))[0, :, 0].tolist() == [51, 102, 0, 255]


@pytest.mark.parametrize("codec", ["png", "tiff"])
@pytest.mark.parametrize("most", [255, 4095, 65535])
def test_colour_in_16_bits_is_scaled_by_its_range_too(codec, most):
    colours = np.dstack([RAMP, 1 - RAMP, RAMP / 2])
    writer = av.CodecContext.create(codec, "w")
    writer.width, writer.height, writer.pix_fmt = 256, 4, "rgb48be" if codec == "png" else "rgb48le"
    frame = av.VideoFrame.from_ndarray((colours * most).round().astype("uint16"), "rgb48le")
    data = b"".join(map(bytes, [*writer.encode(frame), *writer.encode()]))
    assert np.abs(decode(data) - 255 * colours).max() <= 1


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_fax_gets_square_pixels(orientation):
    page = Image.new("1", (408, 196), 1)
    ImageDraw.Draw(page).ellipse((102, 49, 306, 147), fill=0)
    pixels = decode(encoded(page, "TIFF", dpi=(204, 98), compression="group4", tiffinfo={0x0112: orientation}))
    rows, columns = np.nonzero(pixels[..., 0] < 128)
    assert (pixels.shape[:2], np.ptp(rows)) == ((408, 408), pytest.approx(np.ptp(columns), abs=3))


def test_too_many_pixels_are_refused_from_the_header_alone():
    assert "decode.max_pixels" in decode(png(100_000, 100_000, 8, 2, [b""])).message
    assert "decode.max_pixels" in decode(encoded(PHOTO), max_pixels=1000).message
    assert DecodeOptions().max_pixels > 16320 * 12240  # a 200-megapixel photo


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "llava", "qwen3-vl"])
@pytest.mark.parametrize("size", [(1, 1), (300, 1), (300, 3), (3, 300), (690, 15420)])
def test_an_odd_shape_keeps_its_colour_or_fails_its_row(checkpoint, family, size):
    record = Harness(checkpoint(family)).record(
        {"question": "q", "image": encoded(Image.new("RGB", size, (200, 100, 0)))}
    )
    if record.failure:
        assert (family, record.failure.kind) == ("qwen3-vl", "processor_refused")
    else:
        tile = record.request.tiles[0]
        pixels = tile.pixels.transpose(0, 3, 1, 2) if tile.channels_last else tile.pixels
        assert [set(channel.flat) for channel in pixels.reshape(len(pixels), 3, -1).swapaxes(0, 1)] == [
            {200},
            {100},
            {0},
        ]


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_unreadable_exif_gives_the_pixels_and_a_notice(kind):
    def decoded(**metadata):
        record, meter = Record("row", images=[Media(data=encoded(PHOTO, kind, lossless=True, **metadata))]), Meter()
        apply([Decode(DecodeOptions(), meter)], record, meter)
        return record.images[0].pixels.tobytes(), meter.take().notices

    notice = "Some images have unreadable EXIF data, so they were not rotated."
    assert decoded(exif=b"Exif\0\0junk") == (PHOTO.tobytes(), [notice])
    assert decoded() == (PHOTO.tobytes(), [])


def test_an_animated_png_gives_its_first_frame_and_not_its_fallback():
    frames = [Image.new("RGBA", (4, 4), colour) for colour in ((0, 0, 255, 128), "green")]
    data = encoded(Image.new("RGBA", (4, 4), "red"), save_all=True, append_images=frames, default_image=True, blend=1)
    assert np.abs(decode(data) - (127, 127, 255)).max() <= 1


def test_a_gif_is_white_where_its_first_frame_does_not_reach():
    data = encoded(Image.new("RGB", (2, 1), "red"), "GIF")
    assert decode(data[:6] + struct.pack("<H", 3) + data[8:]).tolist() == [[[255, 0, 0]] * 2 + [[255] * 3]]


@pytest.mark.parametrize("kind", ["ICO", "MPO", "HEIF"])
def test_a_file_of_several_images_gives_its_main_one(kind):
    pillow_heif.register_heif_opener()
    main, other = Image.new("RGB", (64, 64), "red"), Image.new("RGB", (16, 16), "blue")
    if kind == "HEIF":
        data = encoded(other, kind, save_all=True, append_images=[main], primary_index=1)
    else:
        data = encoded(main, kind, save_all=kind == "MPO", append_images=[other])
    assert ((pixels := decode(data)).shape, np.abs(pixels - (255, 0, 0)).max() < 5) == ((64, 64, 3), True)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_tiff_in_which_zero_is_white(bits):
    data = encoded(Image.fromarray(np.array([[0, 2**bits - 1]], f"uint{bits}")), "TIFF")
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    assert decode(data.replace(black_is_zero, white_is_zero))[0, :, 0].tolist() == [255, 0]


def test_the_preview_in_a_cameras_raw_file_is_not_taken_for_the_photo():
    dng = encoded(PHOTO, "TIFF", tiffinfo={254: 1, 330: 8})  # marked as reduced, with the real data in a SubIFD
    tiff = encoded(PHOTO, "TIFF", compression="tiff_lzw")
    assert [decode(data).kind for data in (dng, tiff[:8] + b"CR\2\0" + tiff[12:])] == ["preview_only"] * 2


@pytest.mark.parametrize("orientation", [1, 6])
def test_an_avif_is_cut_to_its_clean_aperture(orientation):
    """Pillow writes none, so one takes the place of a profile of the same length."""
    (exif := Image.Exif())[0x0112] = orientation
    data = bytearray(encoded(PHOTO, "AVIF", icc_profile=bytes(28), exif=exif, quality=100))
    at, links = data.index(b"colrprof"), data.index(b"ipma") + 15
    data[at : at + 36] = b"clap" + struct.pack(">8i", 20, 1, 20, 2, -4, 1, 3, 1)  # its size, and its centre's offset
    data[links + 3] |= 0x80  # the fourth property is essential
    expected = np.rot90(np.asarray(PHOTO)[14:24, 10:30], -(orientation == 6))
    assert np.abs(decode(bytes(data)) - expected).mean() < 4
