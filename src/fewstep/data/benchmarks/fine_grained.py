"""CUB-200-2011 (Wah et al. 2011) and Stanford Cars (Krause et al. 2013), whose classes are split by their numbers."""

import io
import logging
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from fewstep.data.benchmarks import contents
from fewstep.data.benchmarks.contents import Box, Contents, Packed, wrong_contents
from fewstep.data.benchmarks.pickles import DOWNLOAD_AGAIN
from fewstep.data.images import folders
from fewstep.data.images.sources import MAX_FILE_BYTES, ImageFile, on_disk
from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError, missing_extra

log = logging.getLogger("fewstep")

CUB, BIRDS, CARS = "CUB_200_2011", 200, 196
BIRD_ZOOM = 1.5  # Torchmeta resizes CUB to 126 px, and cuts out the middle 84
ANNOTATIONS = "cars_train_annos.mat"
MAX_ARCHIVE_BYTES = 2**32  # unpacked. The real one holds 1.2 GB
MAX_ANNOTATION_BYTES = 2**24
_CUB_ADDRESS = f"https://data.caltech.edu/records/65de6-vp158/files/{CUB}.tgz"
_SPLIT_BY_INDEX: tuple[Split, ...] = ("train", "val", "train", "test")


def alternating(indices: Mapping[str, int]) -> dict[Split, list[str]]:
    """Split classes by index: even ones train, and odd ones alternate between validation and test."""
    return {
        split: sorted(name for name, index in indices.items() if _SPLIT_BY_INDEX[index % 4] == split)
        for split in SPLITS
    }


def bird_indices(names: Collection[str]) -> dict[str, int]:
    """Return the index, from 0, of each class that is named like 001.Black_footed_Albatross."""
    return {name: int(name[:3]) - 1 for name in names if re.match(r"\d{3}\.\w", name)}


def read_cub(folder: Path, wanted: Collection[Split]) -> Contents:
    if not (folder / "images").is_dir():
        raise FewstepError(f"{folder} has no folder images. Unpack {_CUB_ADDRESS} in {folder.parent}.")
    classes, _ = folders.list_classes(folder / "images")
    return Contents(classes, _bird_split(classes, folder), zoom=BIRD_ZOOM)


def read_cub_archive(path: Path, wanted: Collection[Split]) -> Contents:
    labels = [label for label, _ in _images_in_archive(path, read=False)]
    packed = Packed(path, labels, lambda: (image for _, image in _images_in_archive(path, read=True)))
    return Contents([packed], _bird_split(set(labels), path), zoom=BIRD_ZOOM)


def read_cars(folder: Path, wanted: Collection[Split]) -> Contents:
    """Read the training half of Cars, with the box around each car."""
    candidates = [folder / "devkit" / ANNOTATIONS, folder / ANNOTATIONS]
    file = contents.require(next(filter(Path.is_file, candidates), candidates[0]), folder / "cars_train")
    images, classes, indices = contents.require(folder / "cars_train", file), defaultdict(list), {}
    annotations = sorted(_annotations(file))
    for name, number, _ in annotations:
        if not (images / name).is_file():
            raise FewstepError(f"{file} names {name}, which is missing. Put it in {images}.")
        classes[f"cars/{number:03}"].append(on_disk(str(images / name), (name,)))
        indices[f"cars/{number:03}"] = number - 1
    if not classes:
        raise wrong_contents(file, "an annotation for each image", "none")
    boxes = {str(images / name): box for name, _, box in annotations}
    return Contents(dict(classes), alternating(indices), boxes=boxes)


def cut_out(file: ImageFile, box: Box) -> ImageFile:
    """Return a file that holds only the part of the image inside `box`. EXIF rotation does not apply to the box."""

    def read() -> bytes:
        image, part = Image.open(io.BytesIO(file.read()), formats=("JPEG", "PNG")), io.BytesIO()
        left, top, right, bottom = box
        if not (0 <= left < min(right, image.width) and 0 <= top < min(bottom, image.height)):
            raise FewstepError(f"its box in {ANNOTATIONS}, {box}, holds none of it")
        image.crop((left, top, min(right, image.width), min(bottom, image.height))).convert("RGB").save(part, "BMP")
        return part.getvalue()

    return replace(file, stamp=f"{file.stamp} {box}", read=read)


def _bird_split(names: Collection[str], path: Path) -> dict[Split, list[str]]:
    indices = bird_indices(names)
    if not names or len(indices) < len(names):
        found = min(set(names) - indices.keys(), default="none")
        raise FewstepError(
            f"{path} should hold classes such as images/001.Black_footed_Albatross, but it has {found}. "
            f"Replace it with {_CUB_ADDRESS}"
        )
    if len(names) != BIRDS:
        log.warning("%s has %d classes, and CUB has %d. Each keeps the split of its number.", path, len(names), BIRDS)
    return alternating(indices)


def _images_in_archive(path: Path, read: bool) -> Iterator[tuple[str, bytes]]:
    unpacked = 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if (unpacked := unpacked + member.size) > MAX_ARCHIVE_BYTES or member.size > MAX_FILE_BYTES:
                    raise wrong_contents(path, f"at most {MAX_ARCHIVE_BYTES >> 30} GiB", "more")
                image = re.search(r"(?:^|/)images/([^/]+)/[^/.][^/]*\.jpg$", member.name)
                if image and member.isfile() and (stream := archive.extractfile(member)):
                    yield image[1], stream.read() if read else b""
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise FewstepError(f"{path} is not a whole archive. {DOWNLOAD_AGAIN} It is at {_CUB_ADDRESS}") from error


def _annotations(file: Path) -> list[tuple[str, int, Box]]:
    with missing_extra("benchmarks", f"Reading {file}"):
        import scipy.io
    if file.stat().st_size > MAX_ANNOTATION_BYTES:
        raise wrong_contents(file, f"at most {MAX_ANNOTATION_BYTES >> 20} MiB", "more")
    try:
        record = scipy.io.loadmat(file, variable_names=["annotations"])
    except Exception as error:  # a damaged MATLAB file can fail in any way
        raise FewstepError(f"{file} is not a whole MATLAB file. {DOWNLOAD_AGAIN}") from error
    try:
        return [
            (str(row["fname"].item()), int(row["class"].item()), _box(row)) for row in record["annotations"].ravel()
        ]
    except (KeyError, IndexError, ValueError, TypeError) as error:
        raise wrong_contents(file, "annotations with a box and the fields class and fname", "something else") from error


def _box(row: Any) -> Box:
    left, top, right, bottom = (int(row[f"bbox_{name}"].item()) for name in ("x1", "y1", "x2", "y2"))
    return left, top, right, bottom
