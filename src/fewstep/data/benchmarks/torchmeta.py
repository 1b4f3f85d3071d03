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
from fewstep.data.benchmarks.contents import AGAIN, MAX_IMAGES, Contents, Packed, Picture, wrong
from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError, missing_extra

MAX_LABEL_BYTES = 2**22
_WHOLE = "data.hdf5"


def read(folder: Path, wanted: Collection[Split]) -> Contents:
    files = {split: folder / f"{split}_data.hdf5" for split in SPLITS}
    found = contents.by_split("Torchmeta's copy", files, wanted, _packed)
    names = [name for part in found.split.values() for name in part]
    return replace(found, zoom=fine_grained.BIRD_ZOOM) if len(fine_grained.bird_indices(names)) == len(names) else found


def holds_omniglot(folder: Path) -> bool:
    """Torchmeta's CIFAR-100 has a data.hdf5 too."""
    if any(folder.glob("vinyals_*_labels.json")):
        return True
    with contextlib.suppress(FewstepError), _opened(folder / _WHOLE) as file:
        return any(half in file for half in omniglot.CHECKSUMS)
    return False


def read_omniglot(folder: Path, wanted: Collection[Split]) -> Contents:
    """Dark on light again, as in the original files, so that one recipe suits both."""
    path, split = contents.require(folder / _WHOLE, Path("Torchmeta's Omniglot")), omniglot.vinyals_split()
    names = sorted(name for part in split.values() for name in part)
    with _opened(path) as file:
        background = file.get("images_background", ())
        places = [f"images_{'background' if name in background else 'evaluation'}/{name}" for name in names]
        counts = [len(_images(file, place, path)) for place in places]
    labels = [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
    return Contents([Packed(path, labels, partial(_pictures, path, places, invert=True))], split)


def _packed(path: Path, split: Split) -> Packed:
    names = _labels(contents.require(path.with_name(f"{split}_labels.json"), path))
    places = [f"datasets/{name}" for name in names]
    labels: list[str] = []
    with _opened(path) as file:
        for name, place in zip(names, places, strict=True):
            images = _images(file, place, path)
            if len(labels) + len(images) > MAX_IMAGES:
                raise wrong(path, f"at most {MAX_IMAGES:,} images", "more")
            tiered = "label_general" in images.attrs
            labels += [tiered_imagenet.class_name(split, name) if tiered else name] * len(images)
    return Packed(path, labels, partial(_pictures, path, places), tiered_imagenet.read_synsets(path.parent, split))


def _labels(path: Path) -> list[str]:
    try:
        names = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_LABEL_BYTES else None
    except (ValueError, RecursionError) as error:
        raise FewstepError(f"{path} is not a whole JSON list of class names. {AGAIN}") from error
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise wrong(path, f"a list of class names, in at most {MAX_LABEL_BYTES >> 20} MiB", "something else")
    return sorted(set(names))


def _pictures(path: Path, places: Sequence[str], invert: bool = False) -> Iterator[Picture]:
    with _opened(path) as file:
        for place in places:
            images = file[place]
            for start in range(0, len(images), 64):
                for image in _as_bytes(images[start : start + 64], path):
                    yield image.tobytes() if image.ndim == 1 else 255 - image if invert else image


def _as_bytes(images: NDArray[Any], path: Path) -> NDArray[Any]:
    """GAP's authors store Cars' pixels, from 0 to 255, as float32."""
    if images.dtype != np.float32:
        return images
    if not np.array_equal(images, images.round().clip(0, 255)):
        raise wrong(path, "pixels that are whole numbers from 0 to 255", "other numbers")
    return images.astype(np.uint8)


def _images(file: Any, place: str, path: Path) -> Any:
    """The data set of one class, if it is in this file itself: a link could lead to any other."""
    import h5py

    found = file
    for name in place.split("/"):
        if not isinstance(found, h5py.Group) or not isinstance(found.get(name or ".", getlink=True), h5py.HardLink):
            raise wrong(path, f"the images of a class at {place}", "none there")
        found = found[name]
    if not isinstance(found, h5py.Dataset) or found.external or found.is_virtual:
        raise wrong(path, f"the images of a class at {place}", "none there")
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
        raise FewstepError(f"{path} is not a whole HDF5 file. {AGAIN}") from error
