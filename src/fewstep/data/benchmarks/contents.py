"""What a benchmark's reader returns, and the checks that the readers share."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data.benchmarks.pickles import load_record
from fewstep.data.images.sources import ImageFile
from fewstep.data.stream import SPLIT_WORDS, SPLITS, Split
from fewstep.errors import FewstepError

MAX_PICKLE_BYTES = 2**32  # for a pickle that is loaded whole. The largest real one holds 1.2 GB
MAX_IMAGES = 10**7  # in one file. The largest real one holds 448,695

Box = tuple[int, int, int, int]  # left, top, right and bottom
Picture = bytes | NDArray[np.uint8]  # an encoded image, or (height, width) or (height, width, 3)


@dataclass(frozen=True)
class Packed:
    """The images that are packed in one file. `pictures` yields them in order, and is not called if cached."""

    file: Path
    labels: Sequence[str]
    pictures: Callable[[], Iterator[Picture]]
    synsets: Mapping[str, str] = field(default_factory=dict)  # for labels that name ImageNet classes in words


@dataclass(frozen=True)
class Contents:
    """A benchmark's images and split, and its authors' preprocessing.

    Attributes:
        absent: for each split whose files are missing, a message that says which to put where.
        boxes: what to cut out of an image, by its file's location.
        zoom: images are resized until the shorter side is this many times the model's size, and then centre-cropped.
    """

    images: Mapping[str, list[ImageFile]] | Sequence[Packed]
    split: dict[Split, list[str]]
    absent: Mapping[Split, str] = field(default_factory=dict)
    boxes: Mapping[str, Box] = field(default_factory=dict)
    zoom: float | None = None

    @property
    def synsets(self) -> dict[str, str]:
        parts = () if isinstance(self.images, Mapping) else self.images
        return {name: synset for part in parts for name, synset in part.synsets.items()}


def by_split(
    title: str, files: Mapping[Split, Path], wanted: Collection[Split], read: Callable[[Path, Split], Packed]
) -> Contents:
    """Read a benchmark that has a file for each split. Only the `wanted` files are opened."""
    parts = {split: read(files[split], split) for split in wanted if files[split].is_file()}
    classes = {split: sorted(set(parts[split].labels)) if split in parts else [] for split in SPLITS}
    check_apart(classes, files)
    return Contents(list(parts.values()), classes, absent_files(title, files))


def absent_files(title: str, files: Mapping[Split, Path]) -> dict[Split, str]:
    return {
        split: f"The {SPLIT_WORDS[split]} classes of {title} are missing. Put {file.name} in {file.parent}."
        for split, file in files.items()
        if not file.is_file()
    }


def check_apart(classes: Mapping[Split, Sequence[str]], files: Mapping[Split, Path]) -> None:
    for first, second in itertools.combinations(SPLITS, 2):
        if shared := sorted(set(classes[first]) & set(classes[second])):
            raise FewstepError(
                f"{files[first]} and {files[second].name} share {len(shared)} classes, such as {shared[0]}, but each "
                "split has classes of its own. Replace them with the benchmark's files of those names."
            )


def require(file: Path, beside: Path) -> Path:
    if not file.exists():
        raise FewstepError(f"{beside.name} needs {file.name}, which is missing. Put it in {file.parent}.")
    return file


def pickled(file: Path, *keys: str) -> dict[str, Any]:
    """Load a pickled dict, which must have all of `keys`."""
    if file.stat().st_size > MAX_PICKLE_BYTES:
        raise FewstepError(f"{file} is over {MAX_PICKLE_BYTES >> 30} GiB, the limit. Use the benchmark's own file.")
    with file.open("rb") as stream:
        record = load_record(stream, str(file))
    if not record.keys() >= set(keys):
        raise wrong_contents(file, f"the keys {' and '.join(keys)}", ", ".join(list(record)[:10]) or "none")
    return record


def whole_numbers(value: object, file: Path, key: str) -> NDArray[np.int64]:
    flat = isinstance(value, list | tuple) and all(isinstance(item, int) for item in value)
    array = np.array(value) if flat else value
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or array.ndim != 1 or not array.size:
        raise wrong_contents(file, f"a list of whole numbers as {key}", "something else")
    return np.asarray(array, np.int64)


def check_pixels(dtype: object, shape: tuple[int, ...], file: Path) -> None:
    if dtype != np.uint8 or len(shape) < 3 or shape[3:] not in ((), (3,)) or 0 in shape:
        raise wrong_contents(file, "images as uint8, of n × H × W × 3", f"{dtype} of shape {shape}")
    if shape[0] > MAX_IMAGES or max(shape[1:]) > 4096:
        raise wrong_contents(file, f"at most {MAX_IMAGES:,} images of 4,096 px", f"an array of shape {shape}")


def wrong_contents(file: Path, expected: str, found: str) -> FewstepError:
    return FewstepError(
        f"{file} should hold {expected}, but it has {found}. Put the benchmark's own {file.name} in {file.parent}."
    )
