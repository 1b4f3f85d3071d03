"""Decoding image files to 8-bit pixels."""

import io
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fewstep.data.caching import cached_array
from fewstep.data.images import image_formats
from fewstep.data.images.sources import ImageFile
from fewstep.errors import FewstepError, check_count
from fewstep.resizing import CORNERS, SQUARE, Resize

VERSION = 4  # part of the cache's key: raise it when `_decode` gives other pixels, or refuses more
MAX_PIXELS = 150_000_000
_DRAFT_ABOVE = 2**24  # pixels. A larger JPEG is decoded at a half, a quarter or an eighth of its size
_DRAFT_MARGIN = 3  # a reduced JPEG stays at least this many times larger than its final size
_ORIENTATION, _SUBFILE_TYPE, _BITS_PER_SAMPLE = 0x0112, 0x00FE, 0x0102  # EXIF and TIFF tags
_NEARLY_BLACK = 16  # out of 256 levels. A 12-bit image in a 16-bit file stays below it


def check_shape(size: int, channels: int) -> None:
    check_count("The image size", size)
    if channels not in (1, 3):
        raise FewstepError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.")


def decode_all(files: Sequence[ImageFile], size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    """Decode files to (files, channels, size, size), memory-mapped from the cache. A changed file is decoded again."""

    def parts() -> Iterator[NDArray[np.uint8]]:
        return (decode(file, size, channels, resize)[None] for file in files)

    return cached_array("images", (VERSION, size, channels, resize, [file.stamp for file in files]), len(files), parts)


def decode(file: ImageFile, size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    """Decode a file to (channels, size, size). No `resize` means format 1's: `SQUARE`, with no reduced decoding."""
    try:
        return _decode(file.read(), size, channels, resize)
    except Exception as error:  # Pillow's decoders and zipfile raise many different errors
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        if isinstance(error, UnidentifiedImageError):
            cause = f"it is not an image in {image_formats.NAMES}"
        elif isinstance(error, Image.DecompressionBombError):
            cause = f"it has over {MAX_PIXELS:,} pixels, the limit"
        raise FewstepError(f"Cannot read {file.location}: {cause}. Replace the file or remove it.") from error


def resize_all(pixels: NDArray[np.uint8], size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    """Resize (images, height, width, 3) to (images, channels, size, size), exactly as image files are resized."""
    resize = resize or SQUARE
    if pixels.shape[1:] == (size, size, channels) and resize.is_plain:
        return pixels.transpose(0, 3, 1, 2)
    return np.stack([resize(Image.fromarray(image), size, channels) for image in pixels])


def prepare(image: Image.Image, size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    """Turn an image upright, put it on white if it is transparent, and resize it. `image` is not changed."""
    _check_16_bit_colour(image)
    image.load()  # a TIFF turns itself upright as it loads
    upright = ImageOps.exif_transpose(image) if image.getexif().get(_ORIENTATION, 1) != 1 else image
    image = _to_8_bits(upright)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (resize or SQUARE)(image, size, channels)


def _decode(contents: bytes, size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(io.BytesIO(contents), formats=image_formats.readable())
        if image.width * image.height > MAX_PIXELS:
            raise FewstepError(f"it has {image.width} × {image.height} pixels, and the limit is {MAX_PIXELS:,}")
        if image.format == "TIFF":
            _check_one_page(image)
        if image.width * image.height > _DRAFT_ABOVE and resize and resize.filter not in (CORNERS.filter, "none"):
            least = _DRAFT_MARGIN * max(size, resize.shortest_edge, resize.height, resize.width)
            image.draft(None, (least, least))
        return prepare(image, size, channels, resize)


def _check_one_page(image: Image.Image) -> None:
    """Refuse a TIFF stack. A second page is allowed if it is a preview or a mask."""
    if getattr(image, "is_animated", False):
        first = image.size
        image.seek(1)
        if image.size == first and not image.getexif().get(_SUBFILE_TYPE, 0) & 0b101:
            raise FewstepError("it is a stack of several pages, and each must be a file of its own")
        image.seek(0)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Convert a 16-bit or float image, and refuse one that is out of range or would be nearly black.

    Each type has a fixed range. Stretching an image to its own values would make dark and bright images alike.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all():
        raise FewstepError("it has values that are NaN or infinite, and all must be from 0 to 1")
    if image.mode == "F":
        white, expected = (1 if high <= 1 else 255), "floats must span 0 to 1, or 0 to 255"
    else:
        white = 4095 if getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (12,) else 65535
        expected = f"whole numbers of over 8 bits must span 0 to {white:,}"
    if low < 0 or high > white or (white > 1 and 0 < high < (white + 1) * _NEARLY_BLACK / 256):
        raise FewstepError(f"its values run from {low:g} to {high:g}, and {expected}, so it needs rescaling")
    if image.mode == "F":
        return image.point(lambda value: value * (255 / white) + 0.5).convert("L")
    levels = (np.arange(white + 1) / (white / 255)).round().astype(np.uint8)
    return Image.fromarray(levels[values])


def _check_16_bit_colour(image: Image.Image) -> None:
    """Refuse a nearly black 16-bit colour image. Call this before loading, which keeps only the upper byte."""
    tiles = getattr(image, "tile", None)
    if tiles and image.mode in ("RGB", "RGBA") and any(f";16{order}" in str(tiles[0][3]) for order in "BLN"):
        high = max(np.asarray(image.getchannel(band)).max() for band in "RGB")
        if high < _NEARLY_BLACK:
            raise FewstepError(
                f"its values stay below {256 * (int(high) + 1)}, and whole numbers of over 8 bits must span 0 to "
                "65,535, so it needs rescaling"
            )
