"""The column that a table is trained to predict, and the column that groups its rows."""

import re

import numpy as np
from numpy.typing import NDArray

from fewstep.data.tables import cells, letter_case, quantities, targets
from fewstep.data.tables.column_fitting import kind_of, unit_of
from fewstep.data.tables.table_columns import Cells, HeldTable
from fewstep.data.tables.table_formats import Formats, Range
from fewstep.errors import FewstepError

_TO_CLASSIFY = "If the column holds classes, give --classify."


def is_measured(target: Cells) -> bool:
    """Whether it holds numbers or dates, readable or not. A leading zero, as in 01, makes a name."""
    codes = any(isinstance(cell, str) and re.fullmatch(r"0\d+", cell) for cell in target.distinct)
    if kind_of(target) == "category":
        return target.name not in target.held.table.categorical and bool(quantities.example(target, False))
    return not codes


def answered_rows(held: HeldTable, place: int, numeric: bool) -> Cells:
    """Narrow the table to the rows that have a target. Among classes, only an empty cell is missing."""
    target = held.column(place)
    blank = np.array([cells.is_missing(cell) if numeric else not cells.text(cell) for cell in target.distinct])
    if not (left_out := blank[target.codes]).any():
        return target
    targets.note_blanks(held.table, place, held.row(int(left_out.argmax())), int(left_out.sum()), len(left_out))
    held.rows = held.rows[~left_out]
    return held.column(place)


def refuse_unreadable(target: Cells, has_tasks: bool) -> None:
    """Refuse dates, and numbers with other text than a unit. Without tasks, many numbered classes are usual."""
    if (kind := kind_of(target)) == "category" and target.name not in target.held.table.categorical:
        quantities.refuse(target, not has_tasks, _TO_CLASSIFY)
    if kind == "date":
        raise FewstepError(
            f"{target.title} holds dates, such as {cells.text(target.distinct[0])!r}, which cannot be the target. Add "
            "a column with the number of days from some start, and predict that. To take each date as a class, give "
            "--classify."
        )


def refuse_measurements(target: Cells, formats: Formats) -> None:
    """For a target whose values are to be the classes."""
    if kind_of(target) != "number":
        return
    for cell, count in target.counts().items():
        if count == 1 and not cells.is_missing(cell) and cells.is_number(cells.text(cell)):
            try:
                fractional = formats.number(cell, target.place, cells.unit(cells.text(cell))) % 1 > 0
            except FewstepError:
                continue
            if fractional:
                raise FewstepError(
                    f"Without --task, the values of {target.name!r} are classes, but they look like measurements. Name "
                    "the column of patients, machines or other tasks with --task, or give --classify."
                )


def measurements(
    target: Cells, formats: Formats, unit: str | None = None, trained: Range | None = None
) -> tuple[NDArray[np.float64], str]:
    """Each row's number, and their unit, which is the column's own if `unit` is None."""
    advice = _TO_CLASSIFY if unit is None else ""
    try:
        own = unit_of(target) if unit is None else unit
    except FewstepError as error:
        raise FewstepError(f"{error} {advice}") from None
    return target.read(lambda cell: formats.number(cell, target.place, own, trained), advice), own


def shared_classes(target: Cells) -> list[str]:
    """No split divides these, so genotypes such as AA and Aa can stay apart."""
    written = [cells.text(cell) for cell in target.distinct]
    cased = letter_case.cased_names(written)
    apart = cased if any(map(letter_case.are_genotypes, cased.values())) else {}
    usual = targets.usual_spellings((written[code] for code in target.codes), target.title, images=False, apart=apart)
    return sorted(set(usual.values()))


def names_of(column: Cells, compose: bool) -> tuple[list[str], NDArray[np.int64]]:
    """A column's names in order, with the spellings of one name merged, and each row's place among them."""
    written = [cells.text(cell) for cell in column.distinct]
    if "" in written:
        where = column.where(column.distinct[written.index("")])
        raise FewstepError(f"{where}: the task is missing. Fill it in, or remove the row.")
    names = (written[code] for code in column.codes)
    usual = targets.usual_spellings(names, column.title, images=False, compose=compose)
    places = {name: at for at, name in enumerate(sorted(set(usual.values())))}
    return list(places), np.array([places[usual[name]] for name in written])[column.codes]
