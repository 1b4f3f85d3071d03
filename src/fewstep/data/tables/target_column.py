"""The column that a table is trained to predict, and the column that groups its rows."""

import re

import numpy as np
from numpy.typing import NDArray

from fewstep.data.tables import cells, letter_case, targets
from fewstep.data.tables.column_fitting import find_number_with_text, kind_of, refuse_numbers_with_text, unit_of
from fewstep.data.tables.columns import ColumnCells, InMemoryTable
from fewstep.data.tables.table_formats import Formats, Range
from fewstep.errors import FewstepError, option


def _classify_remedy() -> str:
    return f"If the column holds classes, give {option('classify', 'classify=True')}."


def is_measured(target: ColumnCells) -> bool:
    """Whether the target holds numbers or dates, even unreadable ones. A leading zero, as in 01, makes a name."""
    codes = any(isinstance(cell, str) and re.fullmatch(r"0\d+", cell) for cell in target.distinct)
    if kind_of(target) == "category":
        return target.name not in target.loaded.table.categorical and bool(find_number_with_text(target, False))
    return not codes


def answered_rows(loaded: InMemoryTable, index: int, numeric: bool) -> ColumnCells:
    """Narrow the table to the rows that have a target. Among classes, only an empty cell is missing."""
    target = loaded.column(index)
    blank = np.array([cells.is_missing(cell) if numeric else not cells.text(cell) for cell in target.distinct])
    if not (left_out := blank[target.codes]).any():
        return target
    targets.note_blanks(loaded.table, index, loaded.row(int(left_out.argmax())), int(left_out.sum()), len(left_out))
    loaded.rows = loaded.rows[~left_out]
    return loaded.column(index)


def refuse_unreadable(target: ColumnCells, has_tasks: bool) -> None:
    """Refuse dates, and numbers with text that is not a unit. Without tasks, "Room 101" is accepted as a class."""
    if (kind := kind_of(target)) == "category" and target.name not in target.loaded.table.categorical:
        refuse_numbers_with_text(target, not has_tasks, _classify_remedy())
    if kind == "date":
        raise FewstepError(
            f"{target.title} holds dates, such as {cells.text(target.distinct[0])!r}, which cannot be the target. Add "
            "a column with the number of days from some start, and predict that. To take each date as a class, give "
            f"{option('classify', 'classify=True')}."
        )


def refuse_measurements(target: ColumnCells, formats: Formats) -> None:
    """Refuse a target that is to give the classes, but has a fractional number that occurs only once."""
    if kind_of(target) != "number":
        return
    for cell, count in target.counts().items():
        if count == 1 and not cells.is_missing(cell) and cells.is_number(cells.text(cell)):
            try:
                fractional = formats.number(cell, target.index, cells.unit(cells.text(cell))) % 1 > 0
            except FewstepError:
                continue
            if fractional:
                raise FewstepError(
                    f"Without {option('task')}, the values of {target.name!r} are classes, but they look like "
                    f"measurements. Name the column of patients, machines or other tasks with {option('task')}, or "
                    f"give {option('classify', 'classify=True')}."
                )


def measurements(
    target: ColumnCells, formats: Formats, unit: str | None = None, trained: Range | None = None
) -> tuple[NDArray[np.float64], str]:
    """Return each row's target as a number, and the unit. If `unit` is None, the column's own is used."""
    remedy = _classify_remedy() if unit is None else ""
    try:
        own = unit_of(target) if unit is None else unit
    except FewstepError as error:
        raise FewstepError(f"{error} {remedy}") from None
    return target.read(lambda cell: formats.number(cell, target.index, own, trained), remedy), own


def shared_classes(target: ColumnCells) -> list[str]:
    """Return the classes that all tasks share. They are never split, so genotypes such as AA and Aa may differ."""
    written = [cells.text(cell) for cell in target.distinct]
    cased = letter_case.cased_names(written)
    apart = cased if any(map(letter_case.are_genotypes, cased.values())) else {}
    usual = targets.usual_spellings((written[code] for code in target.codes), target.title, images=False, apart=apart)
    return sorted(set(usual.values()))


def names_of(column: ColumnCells, compose: bool) -> tuple[list[str], NDArray[np.int64]]:
    """Return a column's sorted names, with the spellings of each merged, and each row's index among them."""
    written = [cells.text(cell) for cell in column.distinct]
    if "" in written:
        where = column.where(column.distinct[written.index("")])
        raise FewstepError(f"{where}: the task is missing. Fill it in, or remove the row.")
    names = (written[code] for code in column.codes)
    usual = targets.usual_spellings(names, column.title, images=False, compose=compose)
    indices = {name: at for at, name in enumerate(sorted(set(usual.values())))}
    return list(indices), np.array([indices[usual[name]] for name in written])[column.codes]
