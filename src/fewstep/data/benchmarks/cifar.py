"""CIFAR-100 (Krizhevsky 2009), split as CIFAR-FS (Bertinetto et al. 2019) or as FC100 (Oreshkin et al. 2018).

It is read from class folders, the official pickles, MetaOptNet's pickles or Torchmeta's HDF5 file.
"""

import re
import tarfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fewstep.data.benchmarks.pickles import DOWNLOAD_AGAIN, load_record, text
from fewstep.data.benchmarks.published import fetch, published_split
from fewstep.data.images.sources import SUFFIXES, ImageFile, by_folder, list_images
from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError, missing_extra
from fewstep.files import cache_folder

Pixels = NDArray[np.uint8]  # (images, height, width, 3)
Benchmark = Literal["cifar-fs", "fc100"]
Classes = Mapping[str, list[ImageFile]] | Mapping[str, Pixels]


ADDRESS = "https://www.cs.toronto.edu/~kriz/"
CHECKSUM = "eb9058c3a382ffc7106e4002c42a8d85"
BENCHMARKS: tuple[Benchmark, ...] = ("cifar-fs", "fc100")
ARCHIVE = "cifar-100-python.tar.gz"
MAX_BYTES = 2**31  # for a pickle, or all the arrays in an HDF5 file. The real ones hold 184 MB
_HDF5 = "data.hdf5"
_OFFICIAL = ("meta", "train", "test")


def find(path: Path) -> Benchmark | None:
    """Return the benchmark whose packed files are at `path`. Class folders beside them take precedence."""
    usual: Benchmark = "fc100" if path.name == "fc100" and (path / "test_labels.json").is_file() else "cifar-fs"
    benchmark = usual if _find_whole(path) else _benchmark_of_split_files(path)
    return None if benchmark and any(file.suffix.lower() in SUFFIXES for file in path.glob("*/**/*")) else benchmark


def _benchmark_of_split_files(path: Path) -> Benchmark | None:
    return next((benchmark for benchmark in BENCHMARKS if _find_split(path, benchmark)), None)


def read(path: Path, benchmark: Benchmark) -> tuple[Classes, dict[Split, list[str]]] | None:
    """Return the classes and their split, or None if `path` holds other images."""
    split = published_split(benchmark)
    names = sorted(name for part in split.values() for name in part)
    classes: Classes
    if folder := _find_split(path, benchmark):
        return _name_classes({part: _read_split(folder, benchmark, part) for part in SPLITS}, split, names)
    if whole := _find_whole(path):
        classes = {_normalized(name): pixels for name, pixels in _read_whole(whole).items()}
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


def _find_whole(path: Path) -> Path | None:
    """Find the archive, the HDF5 file or the folder of official pickles, at `path` or one level below."""
    if path.is_file() and path.name.lower().endswith((".tar.gz", ".tgz", ".tar", ".hdf5")):
        return path
    if (path / "test_labels.json").is_file() and (above := path.resolve().parent / _HDF5).is_file():
        return above  # Torchmeta keeps the labels of cifar-fs and of fc100 in folders beside it
    if folder := _find_folder(path, lambda folder: any((folder / name).is_file() for name in _OFFICIAL), "cifar"):
        return folder
    found = ((name, _find_folder(path, lambda folder: (folder / name).is_file(), "cifar")) for name in (ARCHIVE, _HDF5))  # noqa: B023
    return next((folder / name for name, folder in found if folder), None)


def _find_split(path: Path, benchmark: str) -> Path | None:
    """Find the folder of MetaOptNet's pickles for this benchmark."""
    return _find_folder(path, lambda folder: bool(_split_files(folder, benchmark)), benchmark[:2])


def _read_whole(path: Path) -> dict[str, Pixels]:
    if path.suffix.lower() == ".hdf5":
        return _read_hdf5(path)
    records = {name: _load(path / name) for name in _OFFICIAL} if path.is_dir() else _read_archive(path)
    names = _field(records["meta"], "fine_label_names", f"meta in {path}")
    halves = [_examples(records[half], "fine_labels", f"{half} in {path}") for half in _OFFICIAL[1:]]
    if halves[0][0].shape[1:] != halves[1][0].shape[1:]:
        raise FewstepError(f"The images of train and of test in {path} differ in size. Replace it with {ARCHIVE}.")
    classes = _by_label(*(np.concatenate(parts) for parts in zip(*halves, strict=True)))
    if names.ndim != 1 or not classes.keys() <= set(range(len(names))):
        raise FewstepError(f"Some labels in {path} have no name in its meta file. Replace it with {ARCHIVE}.")
    return {text(names[label]): pixels for label, pixels in classes.items()}


def _read_split(folder: Path, benchmark: str, part: str) -> dict[int, Pixels]:
    name = f"{benchmark.upper().replace('-', '_')}_{part}.pickle"
    file = _split_files(folder, benchmark).get(name.lower(), folder / name)
    return _by_label(*_examples(_load(file), "labels", str(file)))


def _find_folder(path: Path, holds: Callable[[Path], bool], prefix: str) -> Path | None:
    """Find a folder that `holds` accepts: `path`, a pickle's folder, or a subfolder that starts with `prefix`."""
    if path.is_file():
        folders = [path.parent] if path.suffix.lower() in ("", ".pickle") else []
    else:
        inside = sorted(path.iterdir()) if path.is_dir() else []
        folders = [path, *(child for child in inside if child.name.lower().startswith(prefix))]
    return next((folder for folder in folders if folder.is_dir() and holds(folder)), None)


def _split_files(folder: Path, benchmark: str) -> dict[str, Path]:
    files = {file.name.lower().replace("-", "_"): file for file in folder.iterdir()}
    prefix = benchmark.replace("-", "_") + "_"
    return {name: file for name, file in files.items() if name.startswith(prefix) and name.endswith(".pickle")}


def _load(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise FewstepError(f"{file} is missing. Put it beside the benchmark's other files.")
    _check_size(file.stat().st_size, str(file))
    with file.open("rb") as stream:
        return load_record(stream, str(file))


def _read_archive(path: Path) -> dict[str, dict[str, Any]]:
    records, unpacked = {}, 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                _check_size(unpacked := unpacked + member.size, str(path))
                name = PurePosixPath(member.name).name
                if name in _OFFICIAL and member.isfile() and (stream := archive.extractfile(member)):
                    records[name] = load_record(stream, f"{member.name} in {path}")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise FewstepError(f"{path} is not a whole archive. {DOWNLOAD_AGAIN}") from error
    if len(records) < len(_OFFICIAL):
        raise FewstepError(f"{path} is not {ARCHIVE}. If it holds class folders, unpack it and give the folder.")
    return records


def _read_hdf5(path: Path) -> dict[str, Pixels]:
    with missing_extra("benchmarks", f"Reading {path}"):
        import h5py

    def members(group: Any, kind: type) -> dict[str, Any]:
        """Return the members that are stored in this file. Links are skipped, since they may lead to other files."""
        own = (name for name in group if isinstance(group.get(name, getlink=True), h5py.HardLink))
        return {name: group[name] for name in own if isinstance(group[name], kind)}

    try:
        with h5py.File(path, "r") as file:
            found = {
                k: v for group in members(file, h5py.Group).values() for k, v in members(group, h5py.Dataset).items()
            }
            if not found or any(array.external or array.is_virtual for array in found.values()):
                raise FewstepError(
                    f"{path} is not Torchmeta's CIFAR-100, which holds an array at each <coarse>/<fine>."
                )
            _check_size(sum(array.nbytes for array in found.values()), str(path))
            return {name: _images(array[()], f"{name} in {path}") for name, array in found.items()}
    except OSError as error:
        raise FewstepError(f"{path} is not a whole HDF5 file. If it was downloaded, download it again.") from error


def _examples(record: Mapping[str, Any], key: str, location: str) -> tuple[Pixels, NDArray[Any]]:
    pixels, labels = _images(_field(record, "data", location), location), _field(record, key, location)
    if labels.dtype.kind not in "iu" or labels.shape != pixels.shape[:1]:
        raise FewstepError(f"{location} has {len(pixels)} images, so {key!r} must be as many whole numbers.")
    return pixels, labels


def _field(record: Mapping[str, Any], key: str, location: str) -> NDArray[Any]:
    value = record.get(key)
    if isinstance(value, list | tuple) and all(isinstance(item, int | str | bytes) for item in value):
        return np.array(value)
    if not isinstance(value, np.ndarray):
        raise FewstepError(
            f"{location} has no array or flat list {key!r}. Its keys are: {', '.join(list(record)[:10])}."
        )
    return np.asarray(value)


def _images(array: NDArray[Any], location: str) -> Pixels:
    if array.shape[1:] == (3072,):
        array = array.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    if array.dtype != np.uint8 or array.ndim != 4 or array.shape[3] != 3 or not array.size:
        raise FewstepError(
            f"The images of {location} are {array.dtype} of shape {array.shape}. "
            "Expected uint8, of n × 3072 or n × H × W × 3."
        )
    return array


def _by_label(pixels: Pixels, labels: NDArray[Any]) -> dict[int, Pixels]:
    return {int(label): pixels[labels == label] for label in np.unique(labels)}


def _check_size(size: int, location: str) -> None:
    if size > MAX_BYTES:
        raise FewstepError(f"{location} holds over {MAX_BYTES >> 30} GiB, far more than CIFAR-100. Give another file.")
