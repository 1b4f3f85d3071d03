"""Recognising an image by its content, whatever its name, its format or the size at which a run reads it.

An identity is three 64-bit words, made from a 32 px thumbnail. The first is a digest of its pixels. The other two are a
perceptual hash: the signs of its 128 lowest cosine frequencies, few of which change when an image is resized,
compressed again or made grey.
"""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fewstep.data.caching import cached_array
from fewstep.data.digests import Identities, find_digests
from fewstep.data.images.decoding import VERSION, decode
from fewstep.data.images.sources import ImageFile
from fewstep.resizing import SQUARE

log = logging.getLogger("fewstep")


THUMBNAIL = 32
_NOTICE_ABOVE = 20_000  # images
_MAX_DISTANCE = 7  # bits of 128, so that a copy agrees in at least one of the hash's eight 16-bit blocks
_MAX_PER_BLOCK = 64  # candidates to try per block. Only images that all look alike have more
_NEIGHBOURS = 1024  # images on either side of a candidate that it is compared with: its class and the adjacent ones
_MARGIN = 20  # bits. With a smaller margin, two simple drawings of a circle pass for copies

# The cosines are rounded to whole numbers, so that the sums are exact and every machine gets the same signs.
_COSINES = np.round(1024 * np.cos(np.pi * np.outer(np.arange(16), np.arange(THUMBNAIL) + 0.5) / THUMBNAIL))
_LOWEST = np.argsort(np.add.outer(np.arange(16) ** 2, np.arange(16) ** 2), axis=None, kind="stable")[1:129]
_LUMA = np.array([299.0, 587.0, 114.0])
_BIT_COUNTS = np.unpackbits(np.arange(2**16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(1, dtype=np.uint8)


def identify(thumbnails: Iterable[NDArray[np.uint8]]) -> Identities:
    """Compute the identities of thumbnails of shape (3, 32, 32)."""
    return np.concatenate([np.empty((0, 3), np.int64), *_identify_batches(thumbnails)])


def identify_once(key: object, count: int, thumbnails: Callable[[], Iterable[NDArray[np.uint8]]]) -> Identities:
    """Compute identities, or read them from the cache. `key` must change when the images do."""

    def parts() -> Iterator[Identities]:
        if count > _NOTICE_ABOVE:
            log.info("Identifying %s images, once, to keep those that train out of the tests.", f"{count:,}")
        return _identify_batches(thumbnails())

    return np.array(cached_array("identities", (VERSION, key), count, parts)) if count else identify([])


def identify_files(files: Sequence[ImageFile]) -> Identities:
    return identify_once([file.stamp for file in files], len(files), lambda: map(thumbnail, files))


def thumbnail(file: ImageFile) -> NDArray[np.uint8]:
    return decode(file, THUMBNAIL, 3, SQUARE)


def find_images(images: Identities, known: Identities) -> NDArray[np.int64]:
    """Return the index in `known` of the image that each is a copy of, or −1.

    A copy has the same digest, or a hash that is much nearer to that image's than to its neighbours'. So the photos
    of a fixed camera, which all look alike, are copies only where their pixels are the same.
    """
    found = find_digests(images[:, 0], known[:, 0])
    hashes, known_hashes = (np.ascontiguousarray(each[:, 1:]).view(np.uint16) for each in (images, known))
    detailed = np.abs(_hamming(hashes, np.zeros(8, np.uint16)) - 64) <= 24  # a blank image has no signs to compare
    for variant in (hashes, ~hashes):  # the second is the negative, which is how Meta-Dataset stores Omniglot
        rows = np.flatnonzero((found < 0) & detailed)
        indices, distances = _nearest(variant[rows], known_hashes)
        for at in np.flatnonzero(distances <= _MAX_DISTANCE):
            around = slice(max(indices[at] - _NEIGHBOURS, 0), indices[at] + _NEIGHBOURS)
            others = _hamming(known_hashes[around], variant[rows[at]])[known[around, 0] != known[indices[at], 0]]
            if others.min(initial=128) >= 2 * distances[at] + _MARGIN:
                found[rows[at]] = indices[at]
    return found


def _identify_batches(thumbnails: Iterable[NDArray[np.uint8]]) -> Iterator[Identities]:
    remaining = iter(thumbnails)
    while batch := list(itertools.islice(remaining, 64)):
        digests = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in batch)
        grey = np.einsum("nchw,c->nhw", np.stack(batch), _LUMA)
        grey -= grey.sum((1, 2), keepdims=True) // THUMBNAIL**2
        signs = (_COSINES @ grey @ _COSINES.T).reshape(len(batch), -1)[:, _LOWEST] > 0
        hashes = np.packbits(signs, axis=1).tobytes()
        yield np.column_stack([np.frombuffer(digests, "<i8"), np.frombuffer(hashes, "<i8").reshape(-1, 2)])


def _nearest(hashes: NDArray[np.uint16], known: NDArray[np.uint16]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the index and the distance of each hash's nearest known hash, among those sharing a 16-bit block."""
    indices, distances = np.full(len(hashes), -1), np.full(len(hashes), 128)
    for block in range(8):
        order = np.argsort(known[:, block], kind="stable")
        starts = np.searchsorted(known[order, block], np.arange(2**16 + 1))
        first, counts = starts[hashes[:, block]], np.diff(starts)[hashes[:, block]]
        for offset in range(min(counts.max(initial=0), _MAX_PER_BLOCK)):
            rows = np.flatnonzero(counts > offset)
            candidates = order[first[rows] + offset]
            distance = _hamming(hashes[rows], known[candidates])
            nearer = distance < distances[rows]
            indices[rows[nearer]], distances[rows[nearer]] = candidates[nearer], distance[nearer]
    return indices, distances


def _hamming(first: NDArray[np.uint16], second: NDArray[np.uint16]) -> NDArray[np.int64]:
    return np.asarray(_BIT_COUNTS[first ^ second].sum(-1, dtype=np.int64))
