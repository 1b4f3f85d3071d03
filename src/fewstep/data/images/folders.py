"""Reading classes, and any split, from a folder of class folders."""

import dataclasses
import hashlib
import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path

from fewstep.data.images import image_formats
from fewstep.data.images.sources import ImageFile, Parts, by_folder, list_images, warn_of_empty
from fewstep.data.stream import SPLITS, Split
from fewstep.data.tables import cells, letter_case
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

_SPLIT_FOLDERS: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_DATE = re.compile(r"(19|20)\d\d([-_. ]\d\d?){0,2}")
_MOST_LISTED = 5
_LABEL_NOISE = 0.02  # the share of a class's images that may also be in another class

Folders = dict[Parts, list[ImageFile]]
Classes = dict[str, list[ImageFile]]
Conflict = tuple[tuple[Hashable, str], tuple[Hashable, str]]  # the label and the name of each of two copies


def list_classes(path: Path, strict: bool = False) -> tuple[Classes, dict[Split, list[str]]]:
    """Return the files of each class, and the split that top-level train, val and test folders give, if any.

    No class is assigned twice. With `strict`, no split is returned, and an empty class folder is an error.
    """
    folders, depth = _class_folders(path, strict)
    names = _class_names({parts: "/".join(parts[depth:]) for parts in folders}, folders, path, strict)
    classes: Classes = defaultdict(list)
    splits: dict[str, set[Split]] = defaultdict(set)
    for parts, files in folders.items():
        if depth:
            splits[names[parts]].add(split := _SPLIT_FOLDERS[parts[0].lower()])
            files = files if split == "train" else [dataclasses.replace(file, held_out=True) for file in files]
        classes[names[parts]] += files
    if strict and depth:
        log.warning("%s has train, val or test folders, and the images of all are used.", path)
    assigned = {} if strict else _assign(splits, path)
    return dict(classes), assigned


def class_key(name: str) -> str:
    """Normalise a class name for comparison. A single character keeps its case, since `a` and `A` differ."""
    name = unicodedata.normalize("NFC", name)
    return "/".join(part if len(part) == 1 else cells.key(part) for part in name.split("/"))


def without_held_out(classes: Mapping[str, list[ImageFile]], split: Mapping[Split, Sequence[str]]) -> Classes:
    """Remove from the training classes any images that lie in a val or test folder."""
    training = set(split.get("train", ()))
    return {name: [f for f in files if not (f.held_out and name in training)] for name, files in classes.items()}


def check_one_label(classes: Mapping[str, Sequence[ImageFile]], split: Mapping[Split, Sequence[str]]) -> None:
    """Refuse files that are in two classes of one split. A few, as large data sets have, only get a warning."""
    conflicts = [
        conflict
        for names in split.values()
        for conflict in _conflicts((_digest(file), name, file.location) for name in names for file in classes[name])
    ]
    counts = Counter(str(label) for conflict in conflicts for label, _ in conflict)
    if any(count > _LABEL_NOISE * len(classes[name]) for name, count in counts.items()):
        raise _two_labels_error(conflicts)
    if conflicts:
        log.warning(
            "%d image(s) have two labels, and are used with both: %s.", len(conflicts), _list_conflicts(conflicts)
        )


def check_copies_agree(images: Iterable[tuple[Hashable, Hashable, str]]) -> None:
    """Refuse any image with two labels. Each item is (digest of the contents, label, name)."""
    if conflicts := _conflicts(images):
        raise _two_labels_error(conflicts)


def _conflicts(images: Iterable[tuple[Hashable, Hashable, str]]) -> list[Conflict]:
    first: dict[Hashable, tuple[Hashable, str]] = {}
    pairs = ((first.setdefault(digest, (label, name)), (label, name)) for digest, label, name in images)
    return [(one, other) for one, other in pairs if one[0] != other[0]]


def _two_labels_error(conflicts: Sequence[Conflict]) -> FewstepError:
    return FewstepError(f"The same image has two labels: {_list_conflicts(conflicts)}. Keep each image in one class.")


def _list_conflicts(conflicts: Sequence[Conflict]) -> str:
    shown = [" and ".join(f"{name} ({label})" for label, name in conflict) for conflict in conflicts[:_MOST_LISTED]]
    more = f"; and {len(conflicts) - _MOST_LISTED:,} more" if conflicts[_MOST_LISTED:] else ""
    return "; ".join(shown) + more


def _digest(file: ImageFile) -> Hashable:
    try:
        return hashlib.sha256(contents).digest() if (contents := file.read()) else file.location
    except Exception:  # decoding it will say why
        return file.location


def _class_folders(path: Path, strict: bool) -> tuple[Folders, int]:
    """Return the class folders, and the number of leading path parts that name a split: 0 or 1."""
    empty: dict[Parts, str] = {}
    folders = by_folder(list_images(path, empty.__setitem__))
    if not folders:
        raise FewstepError(f"{path} holds no images ({image_formats.NAMES}). Give a folder with one folder per class.")
    # A zip usually wraps its contents in one more folder.
    shared = len(os.path.commonprefix(list(folders)))  # noqa: RUF071 - these are tuples of names, not strings
    wrapper = max(0, min(shared, max(map(len, folders)) - 1))
    folders = {parts[wrapper:]: files for parts, files in folders.items()}
    loose = folders.pop((), [])
    if not folders:
        raise FewstepError(f"The images in {path} are in no class folder. Put each class in a folder of its own.")
    if loose:
        log.warning("Ignoring %d image(s) in no class folder, such as %s.", len(loose), loose[0].location)

    inside = {parts for parts in folders if len(parts) > 1 and parts[0].lower() in _SPLIT_FOLDERS}
    if inside and (outside := sorted(folders.keys() - inside)):
        raise FewstepError(
            f"{path} has train, val or test folders, but {'/'.join(outside[0])} is not a class inside one of them. "
            "Move it into one, or out of the data."
        )
    depth = 1 if inside else 0
    folders = _merge_subfolders(folders, depth, path)
    for parts, location in empty.items():
        if any(parts[wrapper:end] in folders for end in range(len(parts))):
            continue
        if strict:
            raise FewstepError(f"The class folder {location} holds no images. Add some, or remove it.")
        warn_of_empty(parts, location)
    return folders, depth


def _merge_subfolders(folders: Folders, depth: int, path: Path) -> Folders:
    """Merge each folder that holds images with the folders inside it, as one class."""
    children: dict[Parts, set[str]] = defaultdict(set)
    for parts in folders:
        for end in range(depth + 1, len(parts)):
            children[parts[:end]].add(parts[end])
    dated = {parent for parent, names in children.items() if all(map(_DATE.fullmatch, names))}
    owners = children.keys() & folders.keys()
    if not owners:
        if several := sorted(parent for parent in dated if len(children[parent]) > 1):
            name, (one, other, *_) = "/".join(several[0]), sorted(children[several[0]])
            raise FewstepError(
                f"In {path}, {name}/{one} and {name}/{other} may be one class or two. For one, move their images "
                f"up into {name}. For two, rename the folders, such as '{several[0][-1]} {one}'."
            )
        return folders
    for parent in sorted(owners - dated):
        if len(folders[parent]) < len(children[parent]):
            raise FewstepError(
                f"{folders[parent][0].location} lies beside {len(children[parent])} folders, so "
                f"{'/'.join(parent)} may be one class or several. Move it into one of them, or their images up."
            )
    owners |= dated
    joined: Folders = defaultdict(list)
    for parts, files in folders.items():
        joined[next((parts[:end] for end in range(len(parts)) if parts[:end] in owners), parts)] += files
    inner = min(folders.keys() - joined.keys())
    log.warning("Folders inside a class's folder, such as %s, count as that class.", "/".join(inner))
    return dict(joined)


def _class_names(written: Mapping[Parts, str], folders: Folders, path: Path, unsplit: bool) -> dict[Parts, str]:
    """Return each folder's class name, in NFC and in the spelling that has the most images.

    Folders such as CO and Co are two classes. They are refused if the classes will be split, since they may be one.

    Folders such as CO and Co are two classes. Where a split could divide them they are refused, as they may be one.
    """
    cased = _cased_classes(written.values())
    if cased and not unsplit:
        raise letter_case.unclear(str(path), min(cased.values()))

    def key_of(name: str) -> str:
        return cells.tidy(name) if class_key(name) in cased else class_key(name)

    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for parts, name in written.items():
        if re.search(r"[\ud800-\udfff]", name):
            raise FewstepError(
                f"The name of the class folder {os.fsencode(name)!r} in {path} is not in UTF-8, and its encoding is "
                "not stated. Windows writes zips so. Unpack it there and give the folder, or rename the class."
            )
        spellings[key_of(name)][unicodedata.normalize("NFC", name)] += len(folders[parts])
    usual = {key: max(sorted(counts), key=counts.__getitem__) for key, counts in spellings.items()}
    if mixed := [sorted(counts) for counts in spellings.values() if len(counts) > 1]:
        text = "%s spells %d class(es) in several ways, such as %r and %r, which count as one."
        log.warning(text, path, len(mixed), *mixed[0][:2])
    return {parts: usual[key_of(name)] for parts, name in written.items()}


def _cased_classes(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the spellings that differ only in case but may be different classes, by their `class_key`."""
    spellings = defaultdict(set)
    for name in names:
        spellings[class_key(name)].add(name)
    return {
        key: sorted(each)
        for key, each in spellings.items()
        if any(map(letter_case.cased_names, zip(*(name.split("/") for name in each), strict=False)))
    }


def _assign(splits: Mapping[str, set[Split]], path: Path) -> dict[Split, list[str]]:
    """Assign each class to a split. A class that is in several goes to the first of train, val and test."""
    assigned: dict[Split, list[str]] = defaultdict(list)
    for name, own in splits.items():
        assigned[min(own, key=SPLITS.index)].append(name)
    if not (shared := sorted(name for name, own in splits.items() if len(own) > 1)):
        return dict(assigned)
    if len(assigned) == 1:
        log.warning(
            "The held-out folders of %s have no class of their own, and few-shot tasks need new classes. So the "
            "classes are split anew.",
            path,
        )
        return {}
    log.warning(
        "%d class(es) are in several split folders of %s: %s. Each stays in the first of train, val and test, and "
        "is left out of the others.",
        *(len(shared), path, ", ".join(shared[:_MOST_LISTED]) + (", …" if shared[_MOST_LISTED:] else "")),
    )
    return dict(assigned)
