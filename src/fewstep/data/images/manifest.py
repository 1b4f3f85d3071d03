"""Reading a manifest: a table of image paths, relative to its own folder, and their labels."""

import functools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fewstep.data.images.image_formats import SUFFIXES, UNREAD_SUFFIXES
from fewstep.data.images.sources import ImageFile, on_disk
from fewstep.data.tables import cells
from fewstep.data.tables.table import Table
from fewstep.data.tables.targets import labelled
from fewstep.errors import FewstepError, option

_IMAGE_SUFFIXES = SUFFIXES + UNREAD_SUFFIXES
_NUMBER = re.compile(r"[-+]?(\d+|\d*[.,](?P<fraction>\d+))(e[-+]?\d+)?\s?%?", re.IGNORECASE)
_SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!")
_NOT_NUMBERS = ("nan", "n/a", "na", "<na>", "null", "inf", "-inf", "infinity")
_MAX_GRADES = 11  # such as 0 to 5 in halves
_LABEL_NAMES = ("label", "class", "category", "target")

Listing = Callable[[Path], dict[str, list[str]]]  # lists a folder's entries by their `_folded` names


def path_column(table: Table) -> int | None:
    """Return the first column whose cells are mostly image paths, if there is one."""
    rows = table.sample()
    shares = (sum(row.cells[at].lower().endswith(_IMAGE_SUFFIXES) for row in rows) for at in range(len(table.columns)))
    return next((at for at, count in enumerate(shares) if 2 * count > len(rows)), None)


def list_files(table: Table) -> Iterator[ImageFile | FewstepError]:
    """Yield each row's image, or the error that the row has."""
    column, listing = _require_paths(table), functools.cache(_listing)
    for row in table.rows():
        try:
            table.check(row)
            yield _file(table, row.cells[column], table.where(row), listing)
        except FewstepError as error:
            yield error


def list_classes(table: Table, target: str) -> dict[str, list[ImageFile]]:
    """Return the files of each class, sorted by path as they are in class folders."""
    paths, listing = _require_paths(table), functools.cache(_listing)
    rows = labelled(table, table.whole(), _label_column(table, paths, target))
    check_classes((label for _, label in rows), f"The labels in {table.name}")
    classes = defaultdict(list)
    for row, label in rows:
        classes[label].append(_file(table, row.cells[paths], table.where(row), listing))
    return {name: sorted(files, key=lambda file: file.parts) for name, files in classes.items()}


def check_classes(labels: Iterable[str], what: str, noun: str = "image") -> None:
    """Refuse labels that mark a missing value, and numbers with fractions unless they are a few repeated grades."""
    counts = Counter(labels)
    numbers = [number for label in counts if (number := _NUMBER.fullmatch(label))]
    missing = [label for label in counts if label in _SPREADSHEET_ERRORS]
    gaps = [label for label in counts if label.lower() in _NOT_NUMBERS]
    if numbers and len(numbers) + len(gaps) == len(counts):  # among words, NA is a name
        missing += gaps
    if missing:
        raise FewstepError(f"{what} include {missing[0]}, which is no class. Label those {noun}s, or leave them out.")
    fractional = [number[0] for number in numbers if (number["fraction"] or "").strip("0")]
    if fractional and 2 * len(numbers) > len(counts) and (len(counts) > _MAX_GRADES or min(counts.values()) == 1):
        raise FewstepError(
            f"{what} are measurements, such as {fractional[0]}, and a model of {noun}s predicts classes, not numbers. "
            f"Group them into classes, or if each is one, name it in words, such as 'grade {fractional[0]}'."
        )


def _require_paths(table: Table) -> int:
    if not table.sample():
        raise FewstepError(f"{table.name} has a header and no rows. Add a row for each image.")
    if (column := path_column(table)) is None:
        raise FewstepError(
            f"{table.name} has no column of image paths (such as cats/1.jpg), and images are needed here. "
            f"For a table of features, train with {option('target')}, and adapt that run."
        )
    return column


def _label_column(table: Table, paths: int, target: str) -> int:
    if target:
        return table.require(target, f"Give the labels' column with {option('target')}.")
    others = [at for at, name in enumerate(table.columns) if at != paths and name]
    chosen = [at for at in others if cells.key(table.columns[at]) in _LABEL_NAMES] or others
    if len(chosen) != 1:
        listed = ", ".join(table.columns)
        raise FewstepError(
            f"Which column of {table.name} holds the labels? Name it with {option('target')}. It has: {listed}."
        )
    return chosen[0]


def _file(table: Table, written: str, where: str, listing: Listing) -> ImageFile:
    if not written:
        raise FewstepError(f"{where} has no image path. Fill it in, or remove the row.")
    given = Path(table.name).parent / written.replace("\\", "/")
    path = given if os.path.isfile(given) else _find_ignoring_case(given, listing)  # noqa: PTH113 - takes any text, however long
    if path is None:
        raise FewstepError(f"{where} names {given}, which does not exist. Paths are relative to the table's folder.")
    return on_disk(str(path), path.parts)


def _find_ignoring_case(path: Path, listing: Listing) -> Path | None:
    """Find the one file that Windows or macOS would open: they ignore letter case and how accents are encoded."""
    found = Path()
    for part in path.parts:
        names = [part] if os.path.exists(found / part) else listing(found).get(_folded(part), [])  # noqa: PTH110
        if len(names) != 1:
            return None
        found /= names[0]
    return found if found.is_file() else None


def _listing(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    for entry in folder.glob("*"):
        names[_folded(entry.name)].append(entry.name)
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.lower())
