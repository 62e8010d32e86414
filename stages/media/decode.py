"""Turns encoded bytes into upright RGB pixels."""

import io
import re
import struct
import warnings

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from pydantic import Field

from stages.core.cache import SizedCache
from stages.core.errors import RowError, first_line
from stages.core.meter import Meter
from stages.core.options import Options
from stages.core.record import Picture, Record
from stages.core.units import MIB
from stages.io.address import redact_address
from stages.media.pages import is_pdf, render_pdf_page, turn_to_page

_CACHE_BYTES = 64 * MIB
# Not all that Pillow knows: some of its readers run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM", "ICO")
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DecodeOptions(Options):
    max_pixels: int = Field(256_000_000, ge=1)
    pdf_dpi: float = Field(144, gt=0)


class Decode:
    name = "decode"

    def __init__(self, options: DecodeOptions, meter: Meter | None = None) -> None:
        self._meter = meter or Meter()
        self._options = options
        self._recent: SizedCache[tuple[str, int | None], Image.Image] = SizedCache(
            _CACHE_BYTES, lambda image: 4 * image.width * image.height + 1024
        )
        Image.MAX_IMAGE_PIXELS = None  # our own limit takes its place
        warnings.filterwarnings("ignore", module=r"PIL\.")
        self._formats = (*_FORMATS, "HEIF") if _register_heif() else _FORMATS

    def __call__(self, record: Record) -> None:
        for number, picture in enumerate(record.images, 1):
            pixels = self._recent.get(picture.key)
            if pixels is None:
                try:
                    pixels = self._decode(picture)
                except RowError as error:
                    name = redact_address(picture.address) if picture.address else f"image {number}"
                    raise RowError(error.kind, f"{name}: {error.message}") from None
                self._recent.put(picture.key, pixels)
            picture.pixels = pixels
            picture.from_document = picture.page is not None or is_pdf(picture.data or b"")
            picture.width, picture.height = pixels.size

    def _decode(self, picture: Picture) -> Image.Image:
        data = picture.data or b""
        try:
            if is_pdf(data):
                return render_pdf_page(data, picture.page, self._options.pdf_dpi, self._check_size)
            image = Image.open(io.BytesIO(data), formats=self._formats)
            turn_to_page(image, picture.page)
            self._check_size(*image.size)
            image.load()
            _scale_transparent_colour(image, data)
            pixels = _upright(_on_white(image), turn := self._orientation(image))
            plain = image.mode in ("RGB", "L", "P", "1") and not image.has_transparency_data and turn in (None, 1)
            pixels.format = image.format if plain else None  # kept where any reader would find these same pixels
            return pixels
        except RowError:
            raise
        except UnidentifiedImageError:
            raise RowError("not_an_image", _what_else(data, "HEIF" in self._formats)) from None
        except MemoryError:
            raise RowError("too_large", "there is not enough memory to decode it") from None
        except Exception as error:  # Pillow's readers raise many kinds on damaged files
            raise RowError("broken_image", f"the image is damaged: {first_line(error)}") from None

    def _orientation(self, image: Image.Image) -> object:
        try:
            return image.getexif().get(ExifTags.Base.Orientation)
        except (SyntaxError, ValueError, TypeError, LookupError, OverflowError, OSError, struct.error):
            self._meter.notice("Some images have unreadable EXIF data, so they were not rotated.")
            return None

    def _check_size(self, width: int, height: int) -> None:
        if width * height > (limit := self._options.max_pixels):
            raise RowError("too_large", f"{width}x{height} is over {limit:,} pixels (decode.max_pixels)")


def is_heic(data: bytes) -> bool:
    return bool(_HEIC.match(data))


def _register_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener(thumbnails=False, decode_threads=1)
    return True


def _upright(image: Image.Image, orientation: object) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if isinstance(orientation, int) and orientation in _TURNS else image


def _scale_transparent_colour(image: Image.Image, data: bytes) -> None:
    """Pillow brings a PNG's pixels to 8 bits, and leaves its transparent colour at the file's depth."""
    if image.format == "PNG" and (colour := image.info.get("transparency")) is not None:
        depth = data[24]
        if image.mode == "L" and depth < 8:
            image.info["transparency"] = colour * 255 // (2**depth - 1)
        elif image.mode == "RGB" and depth == 16:
            image.info["transparency"] = tuple(level >> 8 for level in colour)


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        values = np.asarray(image)
        grey = ((values.clip(0, 65535).astype(np.uint32) + 128) // 257).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _what_else(data: bytes, reads_heic: bool) -> str:
    if is_heic(data) and not reads_heic:
        return "this is a HEIC image: install panscan's `heic` extra"
    if not data:
        return "the file is empty"
    if data[:256].lstrip().startswith(b"<"):
        return "this is an HTML or XML page, not an image"
    return "this is not an image in a format that panscan reads"
