"""Brings colours to sRGB, from an ICC profile or from the code points of ITU-T H.273 (CICP)."""

import io
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

from stages.core.request import Array

Conversion = Callable[[Image.Image], Image.Image]  # of an image with no alpha, to RGB

_MID_GREY, _LEEWAY = 128, 3  # a gamma of 2.2, as in Adobe RGB, moves it by 1
_PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_LINEAR, _PQ, _HLG = 8, 16, 18
_WHITE_NITS, _PEAK_NITS = 203, 1000  # paper white and the nominal display of ITU-R BT.2408
_KNEE = 0.5  # of white: light above it is compressed, to make room for highlights
_ROWS_AT_ONCE = 16  # so that their floats stay in the cache
_TO_SRGB_PRIMARIES = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # BT.2020
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}


class CodePoints(NamedTuple):
    primaries: int
    transfer: int


class UnusableProfileError(Exception):
    """It is damaged, or is for another kind of image."""


def from_profile(profile: bytes, mode: str) -> Conversion | None:
    """None if it leaves mid-grey alone. Models are trained on such pixels as they are, and transformers keeps them."""
    if mode == "LAB":  # these values are colours by themselves
        return None
    return _from_profile(profile, "CMYK" if mode == "CMYK" else "L" if Image.getmodebase(mode) == "L" else "RGB")


def from_code_points(points: CodePoints) -> Conversion | None:
    """None for the usual curves, which viewers show as sRGB."""
    return partial(_from_curve, points) if points.transfer in (_LINEAR, _PQ, _HLG) else None


def on_white(image: Image.Image, convert: Conversion | None = None) -> Image.Image:
    """As opaque sRGB."""
    if not image.has_transparency_data:
        return convert(image) if convert else image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    if convert:
        layer = Image.merge("RGBA", [*convert(layer.convert("RGB")).split(), layer.getchannel("A")])
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer).convert("RGB")


@lru_cache(maxsize=16)
def _from_profile(profile: bytes, image_mode: str) -> Conversion | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _PROFILE_MODES.get(source.profile.xcolor_space.strip())
        if mode is None or (mode != image_mode and (mode, image_mode) != ("RGB", "L")):
            raise UnusableProfileError
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, UnicodeDecodeError, ImageCms.PyCMSError):
        raise UnusableProfileError from None

    def convert(image: Image.Image) -> Image.Image:
        return transform.apply(image.convert(mode))

    grey = np.asarray(convert(Image.new("L", (1, 1), _MID_GREY)), int)
    return convert if mode == "CMYK" or np.abs(grey - _MID_GREY).max() > _LEEWAY else None


def _from_curve(points: CodePoints, image: Image.Image) -> Image.Image:
    if points.transfer == _LINEAR:
        return image.convert("RGB").point(_srgb(np.arange(256) / 255).tolist() * 3)
    pixels = np.array(image.convert("RGB"))
    for top in range(0, image.height, _ROWS_AT_ONCE):
        rows = pixels[top : top + _ROWS_AT_ONCE]
        rows[:] = _tone_mapped(points, rows)
    return Image.fromarray(pixels)


def _tone_mapped(points: CodePoints, pixels: Array) -> Array:
    signal = np.moveaxis(pixels, -1, 0).reshape(3, -1).astype(np.float32, order="C") / 255  # [3, pixels]
    light = (_pq_nits(signal) if points.transfer == _PQ else _hlg_nits(signal)) / _WHITE_NITS
    light = (np.array(_TO_SRGB_PRIMARIES.get(points.primaries, np.eye(3)), np.float32) @ light).clip(0)
    brightest = light.max(0).clip(_KNEE)  # all three are scaled alike, which keeps the hue
    over = (brightest - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * over / (1 + over)) / brightest
    return _srgb(light).T.reshape(pixels.shape)


def _pq_nits(signal: Array) -> Array:
    """ITU-R BT.2100, table 4."""
    power = signal ** (1 / 78.84375)
    return np.asarray(10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610))


def _hlg_nits(signal: Array) -> Array:
    """ITU-R BT.2100, table 5."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.asarray(_PEAK_NITS * scene * (np.array([0.2627, 0.678, 0.0593], np.float32) @ scene) ** 0.2)


def _srgb(light: Array) -> Array:
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)
