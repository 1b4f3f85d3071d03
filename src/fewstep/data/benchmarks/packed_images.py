"""Unpacking a benchmark's files into one cached array, an image at a time, so that memory use stays flat."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewstep.data.benchmarks.contents import Packed, Picture, wrong_contents
from fewstep.data.caching import cached_array
from fewstep.data.digests import Identities
from fewstep.data.images import decoding
from fewstep.data.images.identities import THUMBNAIL, identify_once
from fewstep.data.images.sources import ImageFile, on_disk
from fewstep.resizing import SQUARE, Resize

log = logging.getLogger("fewstep")

_VERSION = 1  # part of the cache's key: raise it when a reader gives other pixels
_NOTICE_ABOVE = 20_000  # images


@dataclass(frozen=True)
class Unpacked:
    sizes: dict[str, int]
    values: NDArray[np.uint8]  # (images, channels, size, size), class after class in the order of `sizes`
    identify: Callable[[], Identities]  # in the same order


def unpack(parts: Sequence[Packed], size: int, channels: int, resize: Resize | None) -> Unpacked:
    labels = [label for part in parts for label in part.labels]
    stamps = [on_disk(str(part.file), ()).stamp for part in parts]
    source, sizes = (_VERSION, stamps, hashlib.sha256(repr(labels).encode()).hexdigest()), dict(Counter(labels))
    indices = {name: index for index, name in enumerate(sizes)}
    order = np.argsort([indices[label] for label in labels], kind="stable")

    def identify() -> Identities:
        return identify_once(source, len(labels), lambda: _images(parts, THUMBNAIL, 3, SQUARE))[order]

    def in_file_order() -> Iterator[NDArray[np.uint8]]:
        if len(labels) > _NOTICE_ABOVE:
            text = "Unpacking %s images, once. They take %.1f GB in the cache."
            log.info(text, f"{len(labels):,}", len(labels) * channels * size**2 / 1e9)
        return (image[None] for image in _images(parts, size, channels, resize))

    if not labels:
        return Unpacked({}, np.empty((0, channels, size, size), np.uint8), identify)
    key = (source, decoding.VERSION, size, channels, resize)
    values = cached_array("images", key, len(labels), in_file_order)
    if (np.diff(order) == 1).all():
        return Unpacked(sizes, values, identify)
    chunks = np.array_split(order, 1 + len(order) // 1024)
    by_class = cached_array("images", (key, "by class"), len(order), lambda: (values[chunk] for chunk in chunks))
    return Unpacked(sizes, by_class, identify)


def _images(parts: Sequence[Packed], size: int, channels: int, resize: Resize | None) -> Iterator[NDArray[np.uint8]]:
    for part in parts:
        count = 0
        for count, picture in enumerate(part.pictures(), 1):
            yield _pixels(picture, f"image {count} of {part.file}", size, channels, resize)
        if count != len(part.labels):
            raise wrong_contents(part.file, f"{len(part.labels):,} images, one for each label", f"{count:,}")


def _pixels(picture: Picture, location: str, size: int, channels: int, resize: Resize | None) -> NDArray[np.uint8]:
    if isinstance(picture, bytes):
        return decoding.decode(ImageFile((), location, "", lambda: picture), size, channels, resize)
    if picture.shape == (size, size, channels) and (resize or SQUARE).is_plain:
        return picture.transpose(2, 0, 1)
    return decoding.prepare(Image.fromarray(picture), size, channels, resize)
