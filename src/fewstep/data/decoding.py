"""Turning image files into one array of pixels, once."""

import contextlib
import hashlib
import io
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fewstep.data.sources import ImageFile
from fewstep.errors import FewstepError
from fewstep.files import cache_folder, replacing

_VERSION = 1  # part of the cache's key: raise it when `_decode` gives other pixels
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
MAX_PIXELS = 150_000_000


def decode_all(files: Sequence[ImageFile], size: int, channels: int) -> NDArray[np.uint8]:
    """(files, channels, size, size), from the cache when no file has changed."""
    key = repr((_VERSION, size, channels, [file.stamp for file in files]))
    cached = cache_folder() / "images" / f"{hashlib.sha256(key.encode()).hexdigest()}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(cached, mmap_mode="r", allow_pickle=False)
    pixels = np.empty((len(files), channels, size, size), np.uint8)
    for index, file in enumerate(files):
        try:
            pixels[index] = _decode(file.read(), size, channels)
        except Exception as error:  # each of Pillow's decoders, and zipfile, fails in its own way
            cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else str(error).rstrip(".")
            raise FewstepError(f"Cannot read {file.location}: {cause}. Replace the file or remove it.") from error
    with (
        contextlib.suppress(FewstepError),
        replacing(cached) as stream,
    ):  # a cache that cannot be written costs time only
        np.save(stream, pixels)
    return pixels


def resize_all(pixels: NDArray[np.uint8], size: int, channels: int) -> NDArray[np.uint8]:
    """(images, height, width, 3) → (images, channels, size, size), as if each had been a file."""
    if pixels.shape[1:] == (size, size, channels):
        return pixels.transpose(0, 3, 1, 2)
    return np.stack([_resize(Image.fromarray(image), size, channels) for image in pixels])


def _decode(contents: bytes, size: int, channels: int) -> NDArray[np.uint8]:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image: Image.Image = Image.open(io.BytesIO(contents), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise FewstepError(f"it has {image.width} × {image.height} pixels, and the limit is {MAX_PIXELS:,}")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _resize(image, size, channels)


def _resize(image: Image.Image, size: int, channels: int) -> NDArray[np.uint8]:
    image = image.convert("L" if channels == 1 else "RGB").resize((size, size), Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(size, size, channels).transpose(2, 0, 1)
