"""Listing the sources in a folder, and reading each in whichever form it has."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fewstep.data.benchmarks import cifar, discovery, omniglot
from fewstep.data.benchmarks.published import published_split
from fewstep.data.images import folders
from fewstep.data.images.image_set import ImageSet
from fewstep.data.images.sources import SUFFIXES
from fewstep.data.meta_dataset.source import Images, Source
from fewstep.data.meta_dataset.specification import holds_records, read_records
from fewstep.data.stream import SPLITS
from fewstep.data.tables.table_files import is_table
from fewstep.errors import FewstepError
from fewstep.resizing import CORNERS, Resize

_PARTS_OF_A_SOURCE = {"train", "val", "valid", "validation", "test", *omniglot.CHECKSUMS}


def has_records(path: Path) -> bool:
    """Whether `path` holds a source's TFRecord files, or is a folder of such sources."""
    return path.is_dir() and any(map(holds_records, (path, *discovery.subfolders(path))))


def list_sources(path: Path) -> dict[str, Path]:
    """Return the sources by name: each folder in `path`, or `path` alone if it is itself a source."""
    if not path.exists():
        raise FewstepError(f"{path} does not exist. Give a folder with a folder for each source.")
    inside = discovery.subfolders(path) if path.is_dir() else []
    if len(inside) != 1 and discovery.find(path):
        inside = []
    if any(
        each.name.lower() in _PARTS_OF_A_SOURCE or each.name == "cifar-100-python" or _is_class(each) for each in inside
    ):
        inside = []
    return {each.name: each for each in inside} or {path.resolve().name: path}


def read_source(path: Path, size: int, channels: int, resize: Resize | None = CORNERS) -> Source:
    """Read one source. Files and records are decoded when they are drawn, and arrays are resized once and cached."""
    if holds_records(path):
        return read_records(path)
    if reader := discovery.find(path):
        if discovery.holds_omniglot(path):
            source = _decoded(path, size, channels, resize)
            return replace(_omniglot(source.classes), decoded=source.decoded)
        found = reader(SPLITS) if resize is None else discovery.read_by_classes(reader, SPLITS)
        if not isinstance(found.images, Mapping):
            return _decoded(path, size, channels, resize)
        return Source(found.images, found.split)
    if folder := omniglot.find(path):
        return _omniglot(omniglot.list_characters(folder))
    if is_table(path) or cifar.find(path):
        return _decoded(path, size, channels, resize)
    classes, assigned = folders.list_classes(path)
    named = cifar.of_folders({tuple(name.split("/")): files for name, files in classes.items()})
    split = published_split("cifar-fs")
    if not assigned and named.keys() == {name for part in split.values() for name in part}:
        return Source(named, split)
    return Source(classes, assigned or discovery.split_of_classes(classes, path, resize is None) or {})


def _is_class(folder: Path) -> bool:
    """Whether a folder holds images and no folders. A source may have a stray image beside its classes."""
    with os.scandir(folder) as scan:
        return any(entry.name.lower().endswith(SUFFIXES) for entry in scan) and not discovery.subfolders(folder)


def _decoded(path: Path, size: int, channels: int, resize: Resize | None) -> Source:
    images = ImageSet.read(path, size=size, channels=channels, resize=resize)
    classes = {name: images.values[rows.start : rows.stop] for name, rows in images.rows.items()}
    return Source(classes, images.split if images.split_is_given else {}, decoded=images)


def _omniglot(characters: Mapping[str, Images]) -> Source:
    alphabets = published_split("omniglot-alphabets")
    groups = {
        alphabet: sorted(name for name in characters if name.startswith(f"{alphabet}/"))
        for part in alphabets.values()
        for alphabet in part
    }
    split = {part: [name for alphabet in names for name in groups[alphabet]] for part, names in alphabets.items()}
    return Source(characters, split, list(groups.values()), invert=True)
