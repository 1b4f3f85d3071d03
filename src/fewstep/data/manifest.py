"""A table of image paths, relative to itself, and their labels."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fewstep.data import cells
from fewstep.data.sources import SUFFIXES, ImageFile, on_disk
from fewstep.data.tables import Table
from fewstep.data.targets import labelled
from fewstep.errors import FewstepError

_LABEL_NAMES = ("label", "class", "category", "target")


def path_column(table: Table) -> int | None:
    """The first column that mostly names images, if there is one."""
    rows = table.sample()
    shares = (sum(row.cells[at].lower().endswith(SUFFIXES) for row in rows) for at in range(len(table.columns)))
    return next((at for at, count in enumerate(shares) if 2 * count > len(rows)), None)


def list_files(table: Table) -> Iterator[ImageFile | FewstepError]:
    """Each row's image, or what is wrong with the row."""
    column = _require_paths(table)
    for row in table.rows():
        try:
            table.check(row)
            yield _file(table, row.cells[column], table.where(row))
        except FewstepError as error:
            yield error


def list_classes(table: Table, target: str) -> dict[str, list[ImageFile]]:
    """Files are in the order of their paths, as in class folders."""
    paths = _require_paths(table)
    classes = defaultdict(list)
    for row, label in labelled(table, table.whole(), _label_column(table, paths, target)):
        classes[label].append(_file(table, row.cells[paths], table.where(row)))
    return {name: sorted(files, key=lambda file: file.parts) for name, files in classes.items()}


def _require_paths(table: Table) -> int:
    if (column := path_column(table)) is None:
        raise FewstepError(
            f"{table.name} has no column of image paths ({', '.join(SUFFIXES)}), and images are needed here. "
            "For a table of features, train on it with --target, and adapt that run."
        )
    return column


def _label_column(table: Table, paths: int, target: str) -> int:
    if target:
        return table.require(target, "Give the labels' column with --target.")
    others = [at for at, name in enumerate(table.columns) if at != paths and name]
    chosen = [at for at in others if cells.key(table.columns[at]) in _LABEL_NAMES] or others
    if len(chosen) != 1:
        listed = ", ".join(table.columns)
        raise FewstepError(f"Which column of {table.name} holds the labels? Name it with --target. It has: {listed}.")
    return chosen[0]


def _file(table: Table, written: str, where: str) -> ImageFile:
    if not written:
        raise FewstepError(f"{where} has no image path. Fill it in, or remove the row.")
    path = Path(table.name).parent / written.replace("\\", "/")
    if not os.path.isfile(path):  # noqa: PTH113 - this one takes any text, however long
        raise FewstepError(f"{where} names {path}, which does not exist. Paths are relative to the table's folder.")
    return on_disk(str(path), path.parts)
