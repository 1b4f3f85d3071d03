"""CIFAR-100 (Krizhevsky 2009), split as CIFAR-FS (Bertinetto et al. 2019) or as FC100 (Oreshkin et al. 2018)."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from fewstep.data.benchmarks import cifar_files
from fewstep.data.benchmarks.cifar_files import ARCHIVE, Pixels
from fewstep.data.benchmarks.published import fetch, published_split
from fewstep.data.images.sources import SUFFIXES, ImageFile, by_folder, list_images
from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError
from fewstep.files import cache_folder

Benchmark = Literal["cifar-fs", "fc100"]
Classes = Mapping[str, list[ImageFile]] | Mapping[str, Pixels]


ADDRESS = "https://www.cs.toronto.edu/~kriz/"
CHECKSUM = "eb9058c3a382ffc7106e4002c42a8d85"
BENCHMARKS: tuple[Benchmark, ...] = ("cifar-fs", "fc100")


def find(path: Path) -> Benchmark | None:
    """Return the benchmark whose packed files are at `path`. Class folders beside them take precedence."""
    usual: Benchmark = "fc100" if path.name == "fc100" and (path / "test_labels.json").is_file() else "cifar-fs"
    benchmark = usual if cifar_files.find_whole(path) else _benchmark_of_split_files(path)
    return None if benchmark and any(file.suffix.lower() in SUFFIXES for file in path.glob("*/**/*")) else benchmark


def _benchmark_of_split_files(path: Path) -> Benchmark | None:
    return next((benchmark for benchmark in BENCHMARKS if cifar_files.find_split(path, benchmark)), None)


def read(path: Path, benchmark: Benchmark) -> tuple[Classes, dict[Split, list[str]]] | None:
    """Return the classes and their split, or None if `path` holds other images."""
    split = published_split(benchmark)
    names = sorted(name for part in split.values() for name in part)
    classes: Classes
    if folder := cifar_files.find_split(path, benchmark):
        return _name_classes({part: cifar_files.read_split(folder, benchmark, part) for part in SPLITS}, split, names)
    if whole := cifar_files.find_whole(path):
        classes = {_normalized(name): pixels for name, pixels in cifar_files.read_whole(whole).items()}
    elif other := _benchmark_of_split_files(path):
        raise FewstepError(f"{path} holds the files of {other}, not of {benchmark}. Use the recipe {other}.")
    else:
        classes = of_folders(by_folder(list_images(path)))
        if not classes:
            return None
    if missing := [name for name in names if name not in classes]:
        raise FewstepError(
            f"The CIFAR-100 in {path} lacks {len(missing)} of its 100 classes, such as {missing[0]}. "
            f"Replace it with {ADDRESS}{ARCHIVE}"
        )
    return classes, split


def of_folders(folders: Mapping[tuple[str, ...], list[ImageFile]]) -> dict[str, list[ImageFile]]:
    """Return the class folders under CIFAR-100's own names, or nothing if these are other images."""
    classes: dict[str, list[ImageFile]] = {}
    for parts, files in folders.items():
        if parts:  # a class may be in several folders, such as train/apple and test/apple
            classes.setdefault(_normalized(parts[-1]), []).extend(files)
    names = [name for part in published_split("cifar-fs").values() for name in part]
    return classes if len(classes.keys() & names) > len(names) // 2 else {}


def download() -> Path:
    """Fetch the official archive unless it is cached, check it, and return its path."""
    folder = cache_folder() / "cifar100"
    fetch(ADDRESS, ARCHIVE, CHECKSUM, folder, ARCHIVE)
    return folder / ARCHIVE


def _name_classes(
    parts: Mapping[Split, Mapping[int, Pixels]], split: dict[Split, list[str]], names: list[str]
) -> tuple[Classes, dict[Split, list[str]]]:
    """Name the classes of MetaOptNet's files, which hold only numbers, if the numbers are CIFAR-100's own."""
    if all(set(parts[part]) == set(map(names.index, split[part])) for part in SPLITS):
        return {names[label]: pixels for part in parts.values() for label, pixels in part.items()}, split
    classes = {f"{part}/{label:03}": pixels for part in SPLITS for label, pixels in parts[part].items()}
    return classes, {part: [f"{part}/{label:03}" for label in parts[part]] for part in SPLITS}


def _normalized(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())
