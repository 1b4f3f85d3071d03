"""Plain class folders, and the split that they give."""

import logging
import os
from collections import defaultdict
from pathlib import Path

from fewstep.data.sources import SUFFIXES, ImageFile, by_folder, list_images, warn_of_empty
from fewstep.data.stream import Split
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

_SPLIT_FOLDERS: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def list_classes(path: Path, strict: bool = False) -> tuple[dict[str, list[ImageFile]], dict[Split, list[str]]]:
    """The files of each class, and the classes that top-level train, val and test folders assign, if any.

    With `strict`, every class folder counts and none is split off: an empty one is an error.
    """
    empty: list[str] = []
    folders = by_folder(list_images(path, empty.append if strict else warn_of_empty))
    if empty:
        raise FewstepError(
            f"The class folder {empty[0]} holds no images ({', '.join(SUFFIXES)}). Add some, or remove it."
        )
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
    if strict:
        log.warning("%s has train, val or test folders, and the images of all are used.", path)
    elif len(classes) < len(folders):
        log.warning("The split folders of %s share classes, so the classes are pooled and split afresh.", path)
        return dict(classes), {}
    return dict(classes), dict(assigned)
