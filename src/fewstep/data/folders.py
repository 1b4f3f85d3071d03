"""Plain class folders, and how their classes are split."""

import hashlib
import logging
import os
from collections import defaultdict
from pathlib import Path

from fewstep.data.sources import SUFFIXES, ImageFile, by_folder, list_images
from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

_SPLIT_FOLDERS: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def list_classes(path: Path) -> tuple[dict[str, list[ImageFile]], dict[Split, list[str]]]:
    """The files of each class, and the classes that top-level train, val and test folders assign, if any."""
    folders = by_folder(list_images(path))
    if not folders:
        raise FewstepError(f"{path} holds no images ({', '.join(SUFFIXES)}). Give a folder with one folder per class.")
    # A zip usually wraps its contents in one more folder.
    shared = len(os.path.commonprefix(list(folders)))  # noqa: RUF071 - these are tuples of names, not strings
    wrapper = min(shared, max(map(len, folders)) - 1)
    folders = {parts[max(wrapper, 0) :]: files for parts, files in folders.items()}
    loose = folders.pop((), [])
    if not folders:
        raise FewstepError(f"The images in {path} are in no class folder. Put each class in a folder of its own.")
    if loose:
        log.warning("Ignoring %d image(s) in no class folder, such as %s.", len(loose), loose[0].location)

    inside = {parts for parts in folders if len(parts) > 1 and parts[0].lower() in _SPLIT_FOLDERS}
    if not inside:
        return {"/".join(parts): files for parts, files in folders.items()}, {}
    if outside := sorted(folders.keys() - inside):
        raise FewstepError(
            f"{path} has train, val or test folders, but {'/'.join(outside[0])} is not a class inside one of them. "
            "Move it into one, or out of the data."
        )
    classes: dict[str, list[ImageFile]] = defaultdict(list)
    assigned: dict[Split, list[str]] = defaultdict(list)
    for (top, *rest), files in folders.items():
        classes["/".join(rest)] += files
        assigned[_SPLIT_FOLDERS[top.lower()]].append("/".join(rest))
    if len(classes) < len(folders):
        log.warning("The split folders of %s share classes, so the classes are pooled and split afresh.", path)
        return dict(classes), {}
    return dict(classes), dict(assigned)


def split_classes(
    names: list[str], assigned: dict[Split, list[str]], seed: int, at_least: int
) -> dict[Split, list[str]]:
    """Keep what is `assigned`, and fill an absent val or test split from the training classes.

    Each takes a fifth of them, or `at_least`. The order comes from hashes, so no library's version changes it.
    """
    pool = assigned.get("train", []) if assigned else names
    pool = sorted(pool, key=lambda name: hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest())
    share = max(at_least, len(pool) // 5)
    split = dict(assigned)
    for held_out in ("test", "val"):
        if held_out not in split:
            split[held_out], pool = pool[:share], pool[share:]
    split["train"] = pool
    return {part: sorted(split[part]) for part in SPLITS}
