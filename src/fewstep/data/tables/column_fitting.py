"""Deciding what each column of a training table holds, and fitting its scaling or its levels."""

import datetime
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fewstep.data.tables import cells, dates, letter_case
from fewstep.data.tables.cells import Cell
from fewstep.data.tables.columns import ColumnCells, InMemoryTable
from fewstep.data.tables.schema import Column, Kind
from fewstep.data.tables.table_formats import Formats
from fewstep.errors import FewstepError, option

log = logging.getLogger("fewstep")

MAX_LEVELS = 100
_MAX_SAMPLED = 2000  # distinct cells that decide a column's kind
_FEW_VALUES = 10
_MIN_COVERED = 0.2  # a category is kept if its levels cover this share of its filled cells
_OFTEN = 0.05  # if this share of a category's cells is outside its levels, the model has learned to handle such cells
_VERSION = re.compile(r"(0|[1-9]\d?)(\.(0|[1-9]\d?)){2}")
_IDENTIFIER = re.compile(r"\S*[^\W\d_]\S*|\d+(-\d+)*")
_GRADE = re.compile(r"1:\d+|[A-Z]{3} ?\d")  # a few values such as 1:40 or CAD 2 are categories, not times or money
_MULTIPLES = ("k", "m", "M", "c", "d", "g", "μ", "u", "n")  # metric prefixes, as `cells.unit_key` spells them
_YEAR_FIRST = re.compile(r"(\d\d)[-/.]\d\d[-/.](\d\d)(?!\d)")


def fit_columns(
    loaded: InMemoryTable,
    formats: Formats,
    training: NDArray[np.bool_],
    skipped: Collection[int],
    categorical: Collection[int],
) -> tuple[Column, ...]:
    """Fit the feature columns. `skipped` are left out, and `categorical` are those that the user declared so.

    All rows decide how a column is written, but only the `training` rows give its scaling and its levels.
    """
    table, columns = loaded.table, []
    for index, name in sorted(enumerate(table.columns), key=lambda pair: (cells.key(pair[1]), pair[1])):
        if index in skipped or not name:  # an unnamed column is an index
            continue
        table.find(name)  # raises if two columns have this name
        column_cells = loaded.column(index)
        kind = "category" if index in categorical else kind_of(column_cells)
        if kind == "category":
            column = _fit_category(column_cells, training, declared=index in categorical or name in table.categorical)
        else:
            column = _fit_numeric(column_cells, formats, training, kind)
        if column is not None:
            columns.append(column)
    if not columns:
        raise FewstepError(
            f"{table.name} has no column left to predict from. Add columns of numbers, dates or categories that "
            f"repeat, or name fewer in {option('ignore')}."
        )
    return tuple(columns)


def kind_of(column: ColumnCells) -> Kind:
    """Decide a column's kind by the majority of its cells or distinct values. Other cells then count as mistakes."""
    table = column.loaded.table
    filled = {cell: count for cell, count in column.counts().items() if not cells.is_missing(cell)}
    if not filled or column.name in table.categorical:
        return "category"
    sampled = {cell: filled[cell] for cell in list(filled)[:: 1 + len(filled) // _MAX_SAMPLED]}

    def most(chosen: Collection[Cell]) -> bool:
        return 2 * len(chosen) > len(sampled) or 2 * sum(sampled[cell] for cell in chosen) > sum(sampled.values())

    texts = [cell for cell in sampled if isinstance(cell, str)]
    numbers: list[Cell]
    if table.typed:  # its text stays text, even of digits
        numbers = [cell for cell in sampled if cells.is_typed_number(cell) or isinstance(cell, datetime.timedelta)]
        numbers += [cell for cell in texts if cells.is_time(cell)]
    else:
        numbers = [cell for cell in texts if cells.is_number(cell)]
        units = {cells.unit_key(cells.suffix(cell)) for cell in texts if cells.is_number(cell)} - {""}
        if len(units) > 1 and len(filled) <= _FEW_VALUES and not _has_multiples(units):  # such as 1st, 2nd and 3rd
            numbers = [cell for cell in numbers if not cells.suffix(str(cell))]
    if len(numbers) <= _FEW_VALUES and all(_GRADE.fullmatch(str(cell)) for cell in numbers):
        numbers = []
    if most(numbers):
        return "number"
    if len(texts) == len(sampled) and all(map(_VERSION.fullmatch, texts)) and not all(map(_could_be_date, texts)):
        return "category"
    written = [cell for cell in texts if dates.parts(cell)]
    return "date" if most([*written, *(cell for cell in sampled if isinstance(cell, datetime.date))]) else "category"


def _has_multiples(units: Collection[str]) -> bool:
    """Whether two of the units differ only in their prefix, such as W and kW, or mg and kg."""
    bases = [unit[1:] for unit in units if unit.startswith(_MULTIPLES) and 1 < len(unit) <= 4]
    return any(base in units or bases.count(base) > 1 for base in bases)


def unit_of(column: ColumnCells) -> str:
    """Return the single unit of a numeric column. Only a zero or an amount of money may omit it."""
    examples: dict[str, str] = {}
    for cell in column.distinct:
        if not isinstance(cell, str) or ("" in examples and cells.is_plain(cell)):
            continue
        if cells.is_number(cell) and cell.strip("0.,"):
            colons = ":" * cell.count(":")  # beside 1:02:10, 59:30 may be minutes
            examples.setdefault(cells.unit_key(cells.unit(cell)) + colons, cell)
    if len(examples) == 2 and any(cells.currency(cell) and not cells.suffix(cell) for cell in examples.values()):
        examples.pop("", None)
    if len(examples) > 1:
        first, second = list(examples.values())[:2]
        remedy = "every time with seconds" if ":" in first and ":" in second else "the column in one unit"
        raise FewstepError(
            f"{column.where(second)}: {second!r} does not have the unit of {first!r} in row "
            f"{column.first_row(first).number}. Write {remedy}."
        )
    return next(map(cells.unit, examples.values()), "")


def spread_or_one(spread: float, size: float) -> float:
    """Return `spread`, or 1 if it is no more than the rounding error of numbers of this `size`."""
    return spread if spread > 1e-15 * size + 1e-30 else 1.0


def _fit_numeric(column: ColumnCells, formats: Formats, training: NDArray[np.bool_], kind: Kind) -> Column | None:
    try:
        if kind == "number":
            fitted = Column(column.name, kind, unit=unit_of(column))
        else:
            fitted = Column(column.name, kind, first_year=_first_year(column, formats))
        values = column.read(fitted.reader(formats, column.index))[training]
    except FewstepError as error:
        settings = f"{option('categorical')} or {option('ignore')}"
        raise FewstepError(f"{error} If the column is not of {kind}s, name it in {settings}.") from None
    present = np.sort(values[~np.isnan(values)])  # so that sums round alike in any row order
    if not len(present):
        log.warning("Leaving out the column %r, which is empty in the training rows.", column.name)
        return None
    mean, low, high = float(present.mean()), float(present[0]), float(present[-1])
    scale = spread_or_one(float(present.std()) if high > low else 0.0, abs(mean))
    return replace(fitted, mean=mean, scale=scale, gaps=len(present) < len(values), low=low, high=high)


def _could_be_date(cell: str) -> bool:
    found = dates.parts(cell)
    return found is not None and 1 <= min(found.day, found.month) <= 12 and max(found.day, found.month) <= 31


def _first_year(column: ColumnCells, formats: Formats) -> int | None:
    """Check that the column's dates are unambiguous, and return the first year that two digits can stand for."""
    written = {cell: found for cell in column.distinct if isinstance(cell, str) and (found := dates.parts(cell))}
    if not written:
        return None
    example, doubt = min(written, key=lambda cell: len(written[cell].year)), ""
    pairs = [found.groups() for found in map(_YEAR_FIRST.match, written) if found]
    firsts, lasts = {int(first) for first, _ in pairs}, {int(last) for _, last in pairs}
    first_year = dates.first_year({found.year for found in written.values()}, datetime.date.today().year)
    if all(map(_VERSION.fullmatch, written)):
        doubt = "could be a date or a version"
    elif len(lasts) > _FEW_VALUES > len(firsts) and max(lasts) <= 31:
        doubt = "could start or end with the year"
    elif first_year is None:
        doubt = "could be in either of two centuries"
    if doubt:
        raise FewstepError(f"{column.where(example)}: {example!r} {doubt}. Write dates as YYYY-MM-DD.")
    try:
        formats.day_first(column.index)
    except FewstepError as error:
        raise FewstepError(f"{column.title}: {error}.") from None
    return first_year


def _fit_category(column: ColumnCells, training: NDArray[np.bool_], declared: bool) -> Column | None:
    """Fit a category's levels. `declared` means that the user or the file says that it is a category."""
    cased = letter_case.cased_names(cells.text(cell) for cell in column.distinct if not cells.is_absent(cell))
    if not declared:
        remedy = f"If the column holds categories, name it in {option('categorical')}."
        refuse_numbers_with_text(column, numbered_names=True, remedy=remedy)
    filled = {cell: count for cell, count in column.counts(training).items() if not cells.is_absent(cell)}
    counts = Counter[str]()
    for cell, count in filled.items():
        key = cells.key(name := cells.text(cell))
        counts[cells.tidy(name) if key in cased else key] += count
    common = sorted((level for level, count in counts.items() if count > 1), key=lambda level: (-counts[level], level))
    levels = tuple(sorted(common[:MAX_LEVELS]))
    covered = sum(counts[level] for level in levels) / max(1, counts.total())
    if covered >= _MIN_COVERED:
        if cased and not declared and not any(map(letter_case.are_genotypes, cased.values())):
            remedy = f", or name the column in {option('categorical')}"
            raise letter_case.unclear(column.title, min(cased.values()), remedy)
        return Column(column.name, "category", levels=levels, others=1 - covered >= _OFTEN)
    if 2 * counts.total() >= training.sum() and not _are_identifiers(counts):
        cell = max(filled, key=lambda each: len(cells.text(each)))
        stored = " If they are numbers, store them as numbers." if column.loaded.table.typed else ""
        raise FewstepError(
            f"{column.title} has {len(counts):,} different values in {counts.total():,} training rows, such as "
            f"{cells.text(cell)[:60]!r} in row {column.first_row(cell).number}. A model learns from numbers, dates and "
            f"categories that repeat, and not from free text.{stored} Recode the column, or name it in "
            f"{option('ignore')}."
        )
    reason = "whose values hardly repeat" if counts else "which is empty"
    log.warning("Leaving out the column %r, %s in the training rows.", column.name, reason)
    return None


def _are_identifiers(counts: Mapping[str, int]) -> bool:
    """Whether the values are ASCII codes such as A-0413 that hardly repeat. Chinese text has no spaces either."""
    codes = all(name.isascii() and _IDENTIFIER.fullmatch(name) for name in counts)
    return codes and 2 * len(counts) >= sum(counts.values())


_NUMBER_AND_TEXT = re.compile(
    r"(?P<before>(?:\D*[^\w#-])?)(?P<number>-?\d+(?:[.,]\d+)*)(?P<after>(?:[^\w.,:-](?:\D|(?<=\S)\d)*)?)"
)


def find_number_with_text(column: ColumnCells, numbered_names: bool) -> str | None:
    """Return a cell such as "about 55" if the column is mostly numbers with text that is not a unit.

    Read as categories, such numbers would lose their order. "Type 1" to "Type 20" count as names, not numbers. With
    `numbered_names`, so does any word before a whole number, as in "Room 101".
    """
    filled = [cell for cell in column.distinct if not cells.is_missing(cell)]
    short = (cell for cell in filled if isinstance(cell, str) and len(cell) <= 100)
    found = [each for each in map(_NUMBER_AND_TEXT.fullmatch, short) if each and _has_text(each)]
    numbers, texts = {each["number"] for each in found}, {(each["before"], each["after"]) for each in found}
    if 2 * len(found) <= len(filled) or len(numbers) <= _FEW_VALUES or 2 * len(texts) > len(numbers):
        return None
    named = all(each["before"][:1].isalpha() and each["number"].isdecimal() for each in found)
    if named and (numbered_names or (min(map(int, numbers)) <= 1 and max(map(int, numbers)) <= 2 * len(numbers))):
        return None
    return found[0][0]


def refuse_numbers_with_text(column: ColumnCells, numbered_names: bool, remedy: str) -> None:
    if (cell := find_number_with_text(column, numbered_names)) is not None:
        raise FewstepError(
            f"{column.where(cell)}: {cell!r} is a number with text that cannot be read as a unit, like most of the "
            f"column. Write plain numbers in one unit. {remedy}"
        )


def _has_text(found: re.Match[str]) -> bool:
    """Whether there is text around the number. A second number, as in 10/20 or 5+6, makes a code instead."""
    return bool(found["before"] or found["after"]) and not found["after"][1:2].isdecimal()
