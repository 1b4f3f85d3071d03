"""Turning image files into pixels."""

import io
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fewstep.data.caching import cached_array
from fewstep.data.images import image_formats
from fewstep.data.images.depth import check_deep_colour, to_bytes
from fewstep.data.images.sources import ImageFile
from fewstep.errors import FewstepError, check_count
from fewstep.resizing import CORNERS, SQUARE, Resize

VERSION = 3  # part of the cache's key: raise it when `_decode` gives other pixels, or refuses more
MAX_PIXELS = 150_000_000
_DRAFT_ABOVE = 2**24  # pixels. A larger JPEG is decoded at a half, a quarter or an eighth of its size
_DRAFT_MARGIN = 3  # but at no less than so many times the size that it is resized to
_ORIENTATION, _SUBFILE_TYPE = 0x0112, 0x00FE  # tags of EXIF and TIFF


def check_shape(size: int, channels: int) -> None:
    check_count("The image size", size)
    if channels not in (1, 3):
        raise FewstepError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.")


def decode_all(files: Sequence[ImageFile], size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    """(files, channels, size, size) in the cache, and so of any size. It is decoded again when a file has changed."""

    def parts() -> Iterator[NDArray[np.uint8]]:
        return (decode(file, size, channels, resize)[None] for file in files)

    return cached_array("images", (VERSION, size, channels, resize, [file.stamp for file in files]), len(files), parts)


def decode(file: ImageFile, size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    """(channels, size, size). Without a `resize`, as in format version 1: `SQUARE`, from the image at its full size."""
    try:
        return _decode(file.read(), size, channels, resize)
    except Exception as error:  # each of Pillow's decoders, and zipfile, fails in its own way
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        if isinstance(error, UnidentifiedImageError):
            cause = f"it is not an image in {image_formats.NAMES}"
        elif isinstance(error, Image.DecompressionBombError):
            cause = f"it has over {MAX_PIXELS:,} pixels, the limit"
        raise FewstepError(f"Cannot read {file.location}: {cause}. Replace the file or remove it.") from error


def resize_all(pixels: NDArray[np.uint8], size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    """(images, height, width, 3) → (images, channels, size, size), as if each had been a file."""
    resize = resize or SQUARE
    if pixels.shape[1:] == (size, size, channels) and resize.is_plain:
        return pixels.transpose(0, 3, 1, 2)
    return np.stack([resize(Image.fromarray(image), size, channels) for image in pixels])


def prepare(image: Image.Image, size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    """`image` is not changed, and is copied only where it has to be."""
    check_deep_colour(image)
    image.load()  # a TIFF turns itself upright as it loads
    upright = ImageOps.exif_transpose(image) if image.getexif().get(_ORIENTATION, 1) != 1 else image
    image = to_bytes(upright)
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
    """A second page of the same size is another image, or another channel. A smaller one is a preview."""
    if getattr(image, "is_animated", False):
        first = image.size
        image.seek(1)
        if image.size == first and not image.getexif().get(_SUBFILE_TYPE, 0) & 0b101:  # a preview or a mask
            raise FewstepError("it is a stack of several pages, and each must be a file of its own")
        image.seek(0)
