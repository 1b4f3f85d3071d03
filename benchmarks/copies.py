"""How well copies of an image are recognised, and what that costs. benchmarks/results.csv has the figures.

python benchmarks/copies.py FOLDER…      each is a folder of images, at any depth
"""

import io
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fewstep.data.images.decoding import prepare
from fewstep.data.images.identities import THUMBNAIL, find_images, identify, thumbnail
from fewstep.data.images.sources import list_images

COPIES = 1000
TIERED_SEEN, TIERED_TEST = 448_695 + 124_261, 206_209


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


CHANGES = {
    "JPEG at quality 75": as_jpeg,
    "resized to 28 px": lambda image: image.resize((28, 28), Image.Resampling.BILINEAR),
    "224 px JPEG": lambda image: as_jpeg(image.resize((224, 224), Image.Resampling.BICUBIC)),
    "grey": ImageOps.grayscale,
}


def measure(folder):
    """The first two thirds of the files are known, and the last third are the other images."""
    files, start = list_images(folder), time.process_time()
    identities = identify(map(thumbnail, files))
    identified = time.process_time()
    known, others = np.split(identities, [2 * len(files) // 3])
    found = find_images(others, known)
    print(
        f"{folder.name}: {len(files):,} images, {identified - start:.1f} CPU s to identify, "
        f"{time.process_time() - identified:.1f} to match. Of {len(others):,} others, {(found >= 0).sum()} match:"
    )
    for at in np.flatnonzero(found >= 0):
        same = "equal" if others[at, 0] == known[found[at], 0] else "near"
        print(f"    {same}: {files[len(known) + at].location} {files[found[at]].location}")
    chosen = np.random.default_rng(0).permutation(len(known))[:COPIES]
    originals = [Image.open(io.BytesIO(files[at].read())).convert("RGB") for at in chosen]
    for name, change in CHANGES.items():
        copies = identify(prepare(change(image), THUMBNAIL, 3) for image in originals)
        print(f"  {name}: {(find_images(copies, known) >= 0).sum()} of {len(copies)} recognised")


def at_tiered_size():
    identities = np.random.default_rng(0).integers(-(2**63), 2**63, (TIERED_SEEN + TIERED_TEST, 3))
    known, others = np.split(identities, [TIERED_SEEN])
    start = time.process_time()
    find_images(others, known)
    print(f"random, as many as tiered-ImageNet: {known.nbytes / 1e6:.1f} MB, {time.process_time() - start:.1f} CPU s")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        measure(Path(argument))
    at_tiered_size()
