"""Detecting which benchmark a path holds, and which reader suits its files."""

import logging
import os
import re
import tarfile
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from fewstep.data.benchmarks import fine_grained, mini_imagenet, omniglot, tiered_imagenet, torchmeta
from fewstep.data.benchmarks.contents import Contents
from fewstep.data.benchmarks.fine_grained import ANNOTATIONS, BIRDS, CARS, CUB
from fewstep.data.benchmarks.pickles import DOWNLOAD_AGAIN
from fewstep.data.benchmarks.published import published_split
from fewstep.data.images.sources import SUFFIXES, is_ignored
from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

Reader = Callable[[Collection[Split]], Contents]  # takes the splits that are wanted, and may return more

_PACKED: dict[str, Callable[[Path, Collection[Split]], Contents]] = {
    r"(train|val|test)_data\.hdf5": torchmeta.read,
    r"mini-imagenet-cache-\w+\.pkl": mini_imagenet.read_caches,
    r"miniImageNet_category_split_\w+\.pickle": mini_imagenet.read_metaoptnet,
    r"(train|val|test)_(images_png\.pkl|images\.npz|labels\.pkl)": tiered_imagenet.read,
}
_ARCHIVES = (".tar.gz", ".tgz", ".tar")


def find(path: Path) -> Reader | None:
    """Return a reader if `path` is a benchmark's folder, one of its files, or a folder holding only that folder."""
    if path.is_file():
        return _reader_for_file(path)
    if not path.is_dir():
        return None
    if found := _reader_for_folder(path):
        return found
    inside = subfolders(path)
    return _reader_for_folder(inside[0]) if len(inside) == 1 else None


def read_by_classes(reader: Reader, wanted: Collection[Split]) -> Contents:
    """Read a benchmark, and swap back mini-ImageNet's val and test files if they hold each other's classes."""
    found = reader(wanted)
    if not mini_imagenet.holds_swapped(found.split):
        return found
    other = {part: mini_imagenet.SWAPPED.get(part, part) for part in SPLITS}
    if {other[part] for part in wanted} != set(wanted):
        found = reader([other[part] for part in wanted])
    absent = {
        other[part]: f"Its val and test files are swapped. {why}" if other[part] != part else why
        for part, why in found.absent.items()
    }
    return replace(found, split={part: found.split[other[part]] for part in SPLITS}, absent=absent)


def holds_omniglot(path: Path) -> bool:
    reader = find(path)
    return isinstance(reader, partial) and reader.func is torchmeta.read_omniglot


def split_of_classes(names: Collection[str], path: Path, version_1: bool = False) -> dict[Split, list[str]] | None:
    """Return the benchmark's split if these class folders are the whole of mini-ImageNet, CUB or Cars.

    Cars is split by class number, which the names of its car models do not give. Format version 1 sorted the names.
    """
    mini = published_split("mini-imagenet")
    if set(names) == {name for part in mini.values() for name in part}:
        return mini
    if len(birds := fine_grained.bird_indices(names)) == BIRDS and "001.Black_footed_Albatross" in birds:
        return fine_grained.alternating(birds) if len(names) == BIRDS else None
    dated = all(re.search(r"\D(19|20)\d\d$", name) for name in names)  # such as Audi TT RS Coupe 2012
    if len(names) == CARS and (dated or re.search(r"(?<![a-z])cars(?![a-z])", path.resolve().name.lower())):
        if not (numbered := all(name.isdecimal() for name in names)) and not version_1:
            log.warning("%s is read as plain class folders. For the split of Cars, give cars_train and devkit.", path)
            return None
        ordered = sorted(names, key=int) if numbered else sorted(names)
        return fine_grained.alternating({name: index for index, name in enumerate(ordered)})
    return None


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as scan:
        names = [entry.name for entry in scan if entry.is_dir()]
    return sorted(folder / name for name in names if not is_ignored(name) and not name.startswith("_"))


def _reader_for_file(file: Path) -> Reader | None:
    name = file.name.lower()
    if name.endswith(_ARCHIVES) and name.startswith("cub"):
        return partial(fine_grained.read_cub_archive, file)
    if name.endswith(_ARCHIVES) and re.match(r"(mini|tiered)[-_]?imagenet|cars?_", name):
        whole = tarfile.is_tarfile(file)
        problem = (
            "is read once it is unpacked. Unpack it, and give the folder."
            if whole
            else f"is no archive. {DOWNLOAD_AGAIN}"
        )
        raise FewstepError(f"{file} {problem}")
    if mini_imagenet.is_table(file):
        return partial(mini_imagenet.read_tables, file.parent)
    if file.name == ANNOTATIONS:
        folder = file.absolute().parent
        return partial(fine_grained.read_cars, folder.parent if folder.name == "devkit" else folder)
    return _reader_for_packed(file.parent, [file.name])


def _reader_for_folder(folder: Path) -> Reader | None:
    names, inside = sorted(entry.name for entry in folder.iterdir()), [each.name for each in subfolders(folder)]
    tables = [folder / f"{split}.csv" for split in SPLITS if f"{split}.csv" in names]
    if tables and inside == ["images"] and not subfolders(folder / "images"):
        return partial(mini_imagenet.read_tables, folder)
    if any(map(mini_imagenet.is_table, tables)) and ("images" in inside or not inside):
        return partial(mini_imagenet.read_tables, folder)
    if folder.resolve().name == CUB and ("images" in inside or "images.txt" in names):
        return partial(fine_grained.read_cub, folder)
    if CUB in inside and (folder / CUB / "images").is_dir() and set(inside) <= {CUB, "segmentations"}:
        return partial(fine_grained.read_cub, folder / CUB)
    annotated = ANNOTATIONS in names or (folder / "devkit" / ANNOTATIONS).is_file()
    is_cars = not subfolders(folder / "cars_train") if "cars_train" in inside else annotated and inside == ["devkit"]
    if is_cars:
        return partial(fine_grained.read_cars, folder)
    found = _reader_for_packed(folder, names) or (
        _reader_for_file(folder / f"{CUB}.tgz") if f"{CUB}.tgz" in names else None
    )
    return None if found and any(file.suffix.lower() in SUFFIXES for file in folder.glob("*/**/*")) else found


def _reader_for_packed(folder: Path, names: Collection[str]) -> Reader | None:
    whole = any(re.fullmatch(r"data\.hdf5|vinyals_\w+_labels\.json", name) for name in names)
    zipped = all(f"{half}.zip" in names for half in omniglot.CHECKSUMS)  # the original files come first
    if whole and not zipped and torchmeta.holds_omniglot(folder):
        return partial(torchmeta.read_omniglot, folder)
    for pattern, read in _PACKED.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return partial(read, folder)
    return None
