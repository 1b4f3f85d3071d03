"""Which files are images, and which of those can be read."""

import functools
import warnings
from collections.abc import Callable
from typing import IO

from PIL import Image

NAMES = "JPEG, PNG, WebP, BMP, TIFF, GIF, AVIF, JPEG 2000 or PPM"
# Pillow has more, but some are not pictures, some have no signature, and EPS runs a program.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".jfi", ".pjpeg", ".pjp", ".mpo"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "GIF": (".gif",),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2", ".j2k", ".jpf", ".jpx"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
SUFFIXES = tuple(suffix for suffixes in _FORMATS.values() for suffix in suffixes)
# Cameras' raw files are refused: most would open as a TIFF, and give only their preview.
_RAW = (".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw", ".raw")
_OTHER = (".heic", ".heif", ".hif", ".jxl", ".dcm", ".dicom", ".svg", ".psd", ".tga", ".pcx", ".qoi", ".exr", ".hdr")
UNREAD_SUFFIXES = (*_RAW, *_OTHER, ".dds", ".dib", ".fits", ".pfm")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")


@functools.cache
def readable() -> tuple[str, ...]:
    """Return the supported formats that this version of Pillow can open."""
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def is_image(name: str, opener: Callable[[], IO[bytes]]) -> bool:
    """Whether a file is an image, by its suffix or first bytes. It may still be damaged or unsupported."""
    if name.lower().endswith(SUFFIXES):
        return True
    try:
        with opener() as file, warnings.catch_warnings(action="ignore"):
            start = file.read(132)
            if name.lower().endswith(UNREAD_SUFFIXES):
                return bool(start)
            if start.startswith((b"\xff\xd8\xff", b"\x89PNG")) or start[4:12] in _HEIF_BRANDS or start[128:] == b"DICM":
                return True
            Image.open(file, formats=readable())
    except (Image.DecompressionBombError, PermissionError):  # reading it will say why
        return True
    except Exception:  # Pillow's readers and zipfile raise many different errors
        return False
    return True
