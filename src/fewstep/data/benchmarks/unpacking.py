"""From packed files to one array in the cache, an image at a time, so that memory does not grow with the files."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewstep.data.benchmarks.contents import Packed, Picture, wrong
from fewstep.data.caching import cached_array
from fewstep.data.decoding import decode, prepare
from fewstep.data.sources import ImageFile, on_disk

log = logging.getLogger("fewstep")

_VERSION = 1  # part of the cache's key: raise it when a reader gives other pixels
_WORTH_A_NOTICE = 20_000  # images


@dataclass(frozen=True)
class Unpacked:
    sizes: dict[str, int]
    values: NDArray[np.uint8]  # (images, channels, size, size), class after class in the order of `sizes`


def unpack(parts: Sequence[Packed], size: int, channels: int) -> Unpacked:
    labels = [label for part in parts for label in part.labels]
    if not labels:
        return Unpacked({}, np.empty((0, channels, size, size), np.uint8))

    def in_file_order() -> Iterator[NDArray[np.uint8]]:
        if len(labels) > _WORTH_A_NOTICE:
            text = "Unpacking %s images, once. They take %.1f GB in the cache."
            log.info(text, f"{len(labels):,}", len(labels) * channels * size**2 / 1e9)
        for part in parts:
            count = 0
            for count, picture in enumerate(part.pictures(), 1):
                yield _pixels(picture, f"image {count} of {part.file}", size, channels)[None]
            if count != len(part.labels):
                raise wrong(part.file, f"{len(part.labels):,} images, one for each label", f"{count:,}")

    stamps = [on_disk(str(part.file), ()).stamp for part in parts]
    key = (_VERSION, size, channels, stamps, hashlib.sha256(repr(labels).encode()).hexdigest())
    values, sizes = cached_array("images", key, len(labels), in_file_order), dict(Counter(labels))
    places = {name: place for place, name in enumerate(sizes)}
    order = np.argsort([places[label] for label in labels], kind="stable")
    if (np.diff(order) == 1).all():
        return Unpacked(sizes, values)
    chunks = np.array_split(order, 1 + len(order) // 1024)
    return Unpacked(sizes, cached_array("images", (key, "by class"), len(order), lambda: (values[c] for c in chunks)))


def _pixels(picture: Picture, location: str, size: int, channels: int) -> NDArray[np.uint8]:
    if isinstance(picture, bytes):
        return decode(ImageFile((), location, "", lambda: picture), size, channels)
    if picture.shape == (size, size, channels):
        return picture.transpose(2, 0, 1)
    return prepare(Image.fromarray(picture), size, channels)
