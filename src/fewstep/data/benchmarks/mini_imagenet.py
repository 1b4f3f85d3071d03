"""mini-ImageNet (Vinyals et al. 2016) in the split of Ravi and Larochelle (2017), as tables or as pickles."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data.benchmarks import contents
from fewstep.data.benchmarks.contents import Contents, Packed, wrong_contents
from fewstep.data.benchmarks.pickles import text
from fewstep.data.benchmarks.published import published_split
from fewstep.data.images.sources import ImageFile, on_disk
from fewstep.data.stream import SPLITS, Split
from fewstep.data.tables.table_files import open_table
from fewstep.errors import FewstepError

TITLE = "mini-ImageNet"
SWAPPED: dict[Split, Split] = {"val": "test", "test": "val"}
_METAOPTNET = "miniImageNet_category_split_{}.pickle"
_OTHER_FILES = (
    "Its train_phase_val and train_phase_test files hold more images of the training classes, and are not used."
)
_TABLE_START = re.compile(rb"\W*filename\W+label\W+([\w.-]+)\W+n\d{8}\b", re.IGNORECASE)


def is_table(file: Path) -> bool:
    """Whether this is one of the benchmark's three tables. Unlike a manifest, it names no image beside it."""
    if file.name not in (f"{split}.csv" for split in SPLITS) or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = _TABLE_START.match(stream.read(300))
    return start is not None and not (file.parent / start[1].decode()).exists()


def read_tables(folder: Path, wanted: Collection[Split]) -> Contents:
    files = {split: folder / f"{split}.csv" for split in SPLITS}
    parts = {split: _read_table(files[split]) if split in wanted and files[split].is_file() else {} for split in SPLITS}
    classes = {split: sorted(part) for split, part in parts.items()}
    contents.check_apart(classes, files)
    images = {name: images for part in parts.values() for name, images in part.items()}
    return Contents(images, classes, contents.absent_files(TITLE, files))


def read_caches(folder: Path, wanted: Collection[Split]) -> Contents:
    files = {split: folder / f"mini-imagenet-cache-{split}.pkl" for split in SPLITS}
    if (longer := folder / "mini-imagenet-cache-validation.pkl").is_file():
        files["val"] = longer
    return contents.by_split(TITLE, files, wanted, _read_cache)


def holds_swapped(split: Mapping[Split, Sequence[str]]) -> bool:
    """Whether val and test hold each other's classes, as Ren et al.'s script wrote them until April 2018."""
    published = published_split("mini-imagenet")
    return any(split[part] for part in SWAPPED) and all(
        set(split[part]) <= set(published[other]) for part, other in SWAPPED.items()
    )


def read_metaoptnet(folder: Path, wanted: Collection[Split]) -> Contents:
    files = {split: folder / _METAOPTNET.format(split.replace("train", "train_phase_train")) for split in SPLITS}
    found = contents.by_split(TITLE, files, wanted, _read_pickle)
    return Contents(found.images, found.split, {split: f"{why} {_OTHER_FILES}" for split, why in found.absent.items()})


def _read_table(file: Path) -> dict[str, list[ImageFile]]:
    table, folder = open_table(file, []), contents.require(file.parent / "images", file)
    columns = [name.lower() for name in table.columns]
    if not {"filename", "label"} <= set(columns):
        raise wrong_contents(file, "the columns filename and label", ", ".join(table.columns)[:80])
    classes = defaultdict(list)
    for row in table.rows():
        table.check(row)
        name, label = (row.cells[columns.index(column)] for column in ("filename", "label"))
        if not name or not label:
            raise FewstepError(f"{table.where(row)} needs a filename and a label. Restore the benchmark's {file.name}.")
        path = next(filter(os.path.isfile, (folder / name, folder / label / name)), None)
        if path is None:
            raise FewstepError(f"{table.where(row)} names {name}, which is missing. Put it in {folder}.")
        classes[label].append(on_disk(str(path), (label, name)))
    if not classes:
        raise wrong_contents(file, "a row for each image", "none")
    return {label: sorted(images, key=lambda image: image.parts) for label, images in classes.items()}


def _read_cache(file: Path, split: Split) -> Packed:
    record = contents.pickled(file, "image_data", "class_dict")
    pixels, classes = _pixels(record["image_data"], file), record["class_dict"]
    if not isinstance(classes, dict) or not classes:
        raise wrong_contents(file, "each class's rows as class_dict", "something else")
    rows = {text(name): contents.whole_numbers(each, file, "a class's rows") for name, each in classes.items()}
    if sum(map(len, rows.values())) > len(pixels) or any(r.min() < 0 or r.max() >= len(pixels) for r in rows.values()):
        raise wrong_contents(file, "an image for each row in class_dict", f"{len(pixels):,} images")
    labels = [name for name, each in rows.items() for _ in each]
    return Packed(file, labels, lambda: (pixels[row] for each in rows.values() for row in each))


def _read_pickle(file: Path, split: Split) -> Packed:
    record = contents.pickled(file, "data", "labels")
    pixels, numbers = _pixels(record["data"], file), contents.whole_numbers(record["labels"], file, "labels").tolist()
    given = record.get("catname2label")
    names = {n: text(name) for name, n in given.items() if isinstance(n, int)} if isinstance(given, dict) else {}
    labels = [names.get(number, f"mini-imagenet/{number:03}") for number in numbers]
    if split != "train" and (set(labels) <= set(published_split("mini-imagenet")["train"]) or len(set(labels)) == 64):
        raise FewstepError(f"{wrong_contents(file, 'held-out classes', 'the training classes')} {_OTHER_FILES}")
    return Packed(file, labels, lambda: iter(pixels))


def _pixels(value: Any, file: Path) -> NDArray[np.uint8]:
    contents.check_pixels(getattr(value, "dtype", type(value).__name__), getattr(value, "shape", ()), file)
    return np.asarray(value)
