"""Torchmeta's HDF5 copies of mini- and tiered-ImageNet, CUB and Omniglot, and those of Cars that GAP's authors make."""

import contextlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data.benchmarks import contents, fine_grained, omniglot, tiered_imagenet
from fewstep.data.benchmarks.contents import MAX_IMAGES, Contents, Packed, Picture, wrong_contents
from fewstep.data.benchmarks.pickles import DOWNLOAD_AGAIN
from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError, missing_extra

MAX_LABEL_BYTES = 2**22
_WHOLE = "data.hdf5"


def read(folder: Path, wanted: Collection[Split]) -> Contents:
    files = {split: folder / f"{split}_data.hdf5" for split in SPLITS}
    found = contents.by_split("Torchmeta's copy", files, wanted, _read_split)
    names = [name for part in found.split.values() for name in part]
    return replace(found, zoom=fine_grained.BIRD_ZOOM) if len(fine_grained.bird_indices(names)) == len(names) else found


def holds_omniglot(folder: Path) -> bool:
    """Whether the folder's data.hdf5 is Omniglot. Torchmeta's CIFAR-100 has a file of the same name."""
    if any(folder.glob("vinyals_*_labels.json")):
        return True
    with contextlib.suppress(FewstepError), _opened(folder / _WHOLE) as file:
        return any(half in file for half in omniglot.CHECKSUMS)
    return False


def read_omniglot(folder: Path, wanted: Collection[Split]) -> Contents:
    """Read Torchmeta's Omniglot, inverted back to dark on light so that it matches the original files."""
    path, split = contents.require(folder / _WHOLE, Path("Torchmeta's Omniglot")), omniglot.vinyals_split()
    names = sorted(name for part in split.values() for name in part)
    with _opened(path) as file:
        background = file.get("images_background", ())
        keys = [f"images_{'background' if name in background else 'evaluation'}/{name}" for name in names]
        counts = [len(_images(file, key, path)) for key in keys]
    labels = [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
    return Contents([Packed(path, labels, partial(_pictures, path, keys, invert=True))], split)


def _read_split(path: Path, split: Split) -> Packed:
    names = _labels(contents.require(path.with_name(f"{split}_labels.json"), path))
    keys = [f"datasets/{name}" for name in names]
    labels: list[str] = []
    with _opened(path) as file:
        for name, key in zip(names, keys, strict=True):
            images = _images(file, key, path)
            if len(labels) + len(images) > MAX_IMAGES:
                raise wrong_contents(path, f"at most {MAX_IMAGES:,} images", "more")
            tiered = "label_general" in images.attrs
            labels += [tiered_imagenet.class_name(split, name) if tiered else name] * len(images)
    return Packed(path, labels, partial(_pictures, path, keys), tiered_imagenet.read_synsets(path.parent, split))


def _labels(path: Path) -> list[str]:
    try:
        names = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_LABEL_BYTES else None
    except (ValueError, RecursionError) as error:
        raise FewstepError(f"{path} is not a whole JSON list of class names. {DOWNLOAD_AGAIN}") from error
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise wrong_contents(path, f"a list of class names, in at most {MAX_LABEL_BYTES >> 20} MiB", "something else")
    return sorted(set(names))


def _pictures(path: Path, keys: Sequence[str], invert: bool = False) -> Iterator[Picture]:
    with _opened(path) as file:
        for key in keys:
            images = file[key]
            for start in range(0, len(images), 64):
                for image in _as_bytes(images[start : start + 64], path):
                    yield image.tobytes() if image.ndim == 1 else 255 - image if invert else image


def _as_bytes(images: NDArray[Any], path: Path) -> NDArray[Any]:
    """Convert float32 pixels from 0 to 255, in which GAP's authors store Cars, to uint8."""
    if images.dtype != np.float32:
        return images
    if not np.array_equal(images, images.round().clip(0, 255)):
        raise wrong_contents(path, "pixels that are whole numbers from 0 to 255", "other numbers")
    return images.astype(np.uint8)


def _images(file: Any, key: str, path: Path) -> Any:
    """Return one class's HDF5 data set. Links are refused, since they may lead to other files."""
    import h5py

    found = file
    for name in key.split("/"):
        if not isinstance(found, h5py.Group) or not isinstance(found.get(name or ".", getlink=True), h5py.HardLink):
            raise wrong_contents(path, f"the images of a class at {key}", "none there")
        found = found[name]
    if not isinstance(found, h5py.Dataset) or found.external or found.is_virtual:
        raise wrong_contents(path, f"the images of a class at {key}", "none there")
    if found.ndim != 1 or h5py.check_vlen_dtype(found.dtype) != np.uint8 or not len(found):
        contents.check_pixels(np.uint8 if found.dtype == np.float32 else found.dtype, found.shape or (), path)
    return found


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with missing_extra("benchmarks", f"Reading {path}"):
        import h5py
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise FewstepError(f"{path} is not a whole HDF5 file. {DOWNLOAD_AGAIN}") from error
