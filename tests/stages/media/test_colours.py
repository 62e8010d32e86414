"""Colour profiles and HDR. The right values follow from the sRGB formula, and from the levels in ITU-R BT.2408."""

import base64
import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from stages.core.apply import apply
from stages.core.conversation import ImagePart, Message
from stages.core.generation import GenerationOptions
from stages.core.meter import Meter
from stages.core.record import Media, Record
from stages.engines.openai.messages import Messages
from stages.media.decode import Decode, DecodeOptions
from tests.support.images import decode, png
from tests.support.models.chats import encoded, picture

pillow_heif.register_heif_opener()
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LIGHT, SHOWN = (55, 13, 200), (128, 64, 229)  # one colour in linear light, and in sRGB


def with_gamma(gamma):
    """The primaries of sRGB, with another curve."""
    at = SRGB.index(b"para")
    return SRGB[:at] + b"para" + bytes(8) + struct.pack(">I", round(gamma * 2**16)) + SRGB[at + 16 :]


def profile(device, space, connection, tag, body):
    """Of version 2, with one tag."""
    header = struct.pack(">I4xI4s4s4s12x4s28x", 144 + len(body), 0x2100000, device, space, connection, b"acsp")
    return (header + SRGB[68:80]).ljust(128, b"\0") + struct.pack(">I4sII", 1, tag, 144, len(body)) + body


LINEAR = with_gamma(1)
LINEAR_GREY = profile(b"mntr", b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_profile_is_applied(kind):
    data = encoded(
        Image.new("RGB", (16, 16), LIGHT), kind, icc_profile=LINEAR, **{"quality": 100} if kind != "TIFF" else {}
    )
    assert np.abs(decode(data) - SHOWN).max() <= 3


def test_a_profile_is_found_in_jpeg_2000_and_bmp():
    def box(kind, body):
        return struct.pack(">I4s", 8 + len(body), kind) + body

    jp2, bmp = (encoded(Image.new("RGB", (4, 4), LIGHT), kind) for kind in ("JPEG2000", "BMP"))
    start, colour, end = (jp2.index(name) - 4 for name in (b"jp2h", b"colr", b"jp2c"))
    jp2 = jp2[:start] + box(b"jp2h", jp2[start + 8 : colour] + box(b"colr", b"\2\0\0" + LINEAR)) + jp2[end:]
    header = struct.pack("<I36s16x4s52xII4x", 124, bmp[18:54], b"DEBM", 124 + len(bmp[54:]), len(LINEAR))
    bmp = bmp[:10] + struct.pack("<I", 138) + header + bmp[54:] + LINEAR
    assert [np.unique(decode(data).reshape(-1, 3), axis=0).tolist() for data in (jp2, bmp)] == [[list(SHOWN)]] * 2


@pytest.mark.parametrize(
    ("image", "icc", "shown"),
    [
        (Image.new("L", (1, 1), 55), LINEAR_GREY, (128,) * 3),
        (Image.new("I;16", (1, 1), 55 * 257), LINEAR_GREY, (128,) * 3),
        (Image.new("LA", (1, 1), (55, 128)), LINEAR_GREY, (191,) * 3),
        (Image.new("RGBA", (1, 1), (*LIGHT, 128)), LINEAR, (191, 159, 242)),
        (Image.new("RGB", (1, 1), LIGHT).quantize(), LINEAR, SHOWN),
        (Image.new("RGB", (1, 1), (128,) * 3), with_gamma(1.8), (146,) * 3),
    ],
    ids=["grey", "16 bits", "grey with alpha", "alpha", "palette", "gamma 1.8"],
)
def test_a_profile_is_applied_in_every_mode_before_the_white_ground(image, icc, shown):
    assert np.abs(decode(encoded(image, icc_profile=icc)) - shown).max() <= 1


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_inks_have_the_colours_that_their_profile_gives(kind):
    """In this one, cyan ink prints a neutral grey with a lightness of 50, and black ink prints black."""
    ramp, corners = bytes(range(256)), b"\xff\x80\x80\0\x80\x80" * 4 + b"\x80\x80\x80\0\x80\x80" * 4
    table = struct.pack(">4s4x3Bx9I", b"mft1", 4, 3, 2, *np.eye(3, dtype=int).flatten() << 16)
    icc = profile(b"prtr", b"CMYK", b"Lab ", b"A2B0", table + ramp * 4 + corners + ramp * 3)
    assert np.abs(decode(encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), kind, icc_profile=icc)) - 119).max() <= 2


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("icc", [None, SRGB, with_gamma(2.2)], ids=["none", "sRGB", "gamma 2.2"])
def test_a_profile_that_leaves_mid_grey_alone_changes_no_pixel(kind, icc):
    data = encoded(picture(1), kind, icc_profile=icc)
    assert np.array_equal(decode(data), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("icc", [b"junk", LINEAR[:200], LINEAR_GREY], ids=["junk", "cut", "for grey"])
def test_a_profile_that_cannot_be_used_is_left_out_with_a_notice(icc):
    assert np.array_equal(decode(encoded(picture(1), icc_profile=icc), meter := Meter()), picture(1))
    assert ["colour profile" in notice for notice in meter.take().notices] == [True]


@pytest.mark.parametrize("kind", ["PNG", "HEIF"])
@pytest.mark.parametrize(("transfer", "level", "shown"), [(16, 97, 100), (18, 97, 100), (8, 55, 128), (13, 97, 97)])
def test_a_grey_card_is_as_bright_under_any_curve(kind, transfer, level, shown):
    """In PQ (16) and HLG (18) it stands at 38%, and gives 26 of white's 203 nits, which is 100 in sRGB."""
    if kind == "PNG":
        data = png(1, 1, 8, 2, [bytes([level] * 3)], (b"cICP", bytes([9, transfer, 0, 1])))
    else:
        grey = Image.new("RGB", (16, 16), (level,) * 3)
        data = encoded(grey, kind, color_primaries=9, transfer_characteristics=transfer, quality=-1)
    assert np.abs(decode(data) - shown).max() <= 2


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_an_hdr_ramp_stays_grey_and_never_turns_darker(transfer):
    ramp = decode(png(1, 256, 8, 2, [bytes([n] * 3) for n in range(256)], (b"cICP", bytes([9, transfer, 0, 1]))))[:, 0]
    assert (np.ptp(ramp, axis=1).max() <= 1, np.diff(ramp, axis=0).min()) == (True, 0)


def test_an_hdr_avif_keeps_its_highlights_apart():
    levels = np.repeat(np.uint8([[0, 97, 148, 170, 191]]), 16, axis=0).repeat(16, axis=1)  # white is at 148
    data = encoded(Image.fromarray(levels).convert("RGB"), "AVIF", quality=100)
    at = data.index(b"nclx") + 4
    black, card, white, bright, brightest = decode(data[:at] + b"\0\x09\0\x10" + data[at + 4 :])[8, 8::16, 1]
    assert (black, card) == (0, pytest.approx(100, abs=2))
    assert 215 < white < bright < brightest


@pytest.mark.parametrize(("icc", "as_it_is"), [(SRGB, True), (LINEAR, False)], ids=["sRGB", "linear"])
def test_a_server_is_sent_the_converted_pixels_with_no_profile(icc, as_it_is):
    data = encoded(Image.new("RGB", (1, 1), LIGHT), icc_profile=icc)
    record = Record("row", messages=[Message("user", (ImagePart(),))], images=[Media(data=data)])
    apply([Decode(DecodeOptions()), Messages(GenerationOptions())], record, Meter())
    sent = base64.b64decode(record.request.payload[0]["content"][0]["image_url"]["url"].partition(",")[2])
    image = Image.open(io.BytesIO(sent))
    assert (sent == data, "icc_profile" in image.info) == (as_it_is, as_it_is)
    assert image.getpixel((0, 0)) == (LIGHT if as_it_is else SHOWN)
