"""Turning image files into pixels."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fewstep.data.caching import cached_array
from fewstep.data.sources import ImageFile
from fewstep.errors import FewstepError, check_count

_VERSION = 2  # part of the cache's key: raise it when `_decode` gives other pixels
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
MAX_PIXELS = 150_000_000

Resize = Callable[[Image.Image, int, int], NDArray[np.uint8]]


def check_shape(size: int, channels: int) -> None:
    check_count("The image size", size)
    if channels not in (1, 3):
        raise FewstepError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.")


def decode_all(files: Sequence[ImageFile], size: int, channels: int) -> NDArray[np.uint8]:
    """(files, channels, size, size) in the cache, and so of any size. It is decoded again when a file has changed."""

    def parts() -> Iterator[NDArray[np.uint8]]:
        return (decode(file, size, channels)[None] for file in files)

    return cached_array("images", (_VERSION, size, channels, [file.stamp for file in files]), len(files), parts)


def decode(file: ImageFile, size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    """(channels, size, size), by Lanczos resampling unless another way to `resize` is given."""
    try:
        return _decode(file.read(), size, channels, resize)
    except Exception as error:  # each of Pillow's decoders, and zipfile, fails in its own way
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        if isinstance(error, UnidentifiedImageError):
            cause = "it is not an image in PNG, JPEG, WebP, BMP or TIFF"
        elif isinstance(error, Image.DecompressionBombError):
            cause = f"it has over {MAX_PIXELS:,} pixels, the limit"
        raise FewstepError(f"Cannot read {file.location}: {cause}. Replace the file or remove it.") from error


def resize_all(pixels: NDArray[np.uint8], size: int, channels: int) -> NDArray[np.uint8]:
    """(images, height, width, 3) → (images, channels, size, size), as if each had been a file."""
    if pixels.shape[1:] == (size, size, channels):
        return pixels.transpose(0, 3, 1, 2)
    return np.stack([_resize(Image.fromarray(image), size, channels) for image in pixels])


def _decode(contents: bytes, size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image: Image.Image = Image.open(io.BytesIO(contents), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise FewstepError(f"it has {image.width} × {image.height} pixels, and the limit is {MAX_PIXELS:,}")
    return prepare(image, size, channels, resize)


def prepare(image: Image.Image, size: int, channels: int, resize: Resize | None = None) -> NDArray[np.uint8]:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F" and np.asarray(image).max() <= 1:
        image = image.point(lambda value: value * 255 + 0.5)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (resize or _resize)(image, size, channels)


def _resize(image: Image.Image, size: int, channels: int) -> NDArray[np.uint8]:
    image = image.convert("L" if channels == 1 else "RGB").resize((size, size), Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(size, size, channels).transpose(2, 0, 1)
