"""Deciding what each column of a training table holds, and fitting its scaling or its levels."""

import datetime
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fewstep.data.tables import cells, dates, letter_case, quantities
from fewstep.data.tables.cells import Cell
from fewstep.data.tables.schema import Column, Kind
from fewstep.data.tables.table_columns import Cells, HeldTable
from fewstep.data.tables.table_formats import Formats
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

MAX_LEVELS = 100
_VOTERS = 2000
_FEW_VALUES = 10
_LEAST_COVERED = 0.2  # of a category's filled cells by its levels, for the column to be of use
_OFTEN = 0.05  # the share of a category's filled cells outside its levels, from which a model has learned of such cells
_VERSION = re.compile(r"(0|[1-9]\d?)(\.(0|[1-9]\d?)){2}")
_IDENTIFIER = re.compile(r"\S*[^\W\d_]\S*|\d+(-\d+)*")
_GRADE = re.compile(r"1:\d+|[A-Z]{3} ?\d")  # a few values such as 1:40 or CAD 2 are no times or amounts
_MULTIPLES = ("k", "m", "M", "c", "d", "g", "μ", "u", "n")  # as `cells.unit_key` spells them
_NOT_CATEGORY = "If the column holds categories, name it in --categorical."
_YEAR_FIRST = re.compile(r"(\d\d)[-/.]\d\d[-/.](\d\d)(?!\d)")


def fit_columns(
    held: HeldTable, formats: Formats, training: NDArray[np.bool_], skipped: Collection[int], named: Collection[int]
) -> tuple[Column, ...]:
    """The feature columns, of which the user has `named` some as categories.

    Every row shows how a column is written, and only the `training` rows give its scaling and its levels.
    """
    table, columns = held.table, []
    for place, name in sorted(enumerate(table.columns), key=lambda pair: (cells.key(pair[1]), pair[1])):
        if place in skipped or not name:  # an unnamed column is an index
            continue
        table.find(name)
        own = held.column(place)
        kind = "category" if place in named else kind_of(own)
        if kind == "category":
            column = _category(own, training, declared=place in named or name in table.categorical)
        else:
            column = _measured(own, formats, training, kind)
        if column is not None:
            columns.append(column)
    if not columns:
        raise FewstepError(
            f"{table.name} has no column left to predict from. Add columns of numbers, dates or categories that "
            "repeat, or --ignore fewer."
        )
    return tuple(columns)


def kind_of(column: Cells) -> Kind:
    """What most of a column's cells, or most of its distinct values, are. The other cells are then mistakes."""
    table = column.held.table
    filled = {cell: count for cell, count in column.counts().items() if not cells.is_missing(cell)}
    if not filled or column.name in table.categorical:
        return "category"
    voters = {cell: filled[cell] for cell in list(filled)[:: 1 + len(filled) // _VOTERS]}

    def most(chosen: Collection[Cell]) -> bool:
        return 2 * len(chosen) > len(voters) or 2 * sum(voters[cell] for cell in chosen) > sum(voters.values())

    texts = [cell for cell in voters if isinstance(cell, str)]
    numbers: list[Cell]
    if table.typed:  # its text stays text, even of digits
        numbers = [cell for cell in voters if cells.is_typed_number(cell) or isinstance(cell, datetime.timedelta)]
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
    if len(texts) == len(voters) and all(map(_VERSION.fullmatch, texts)) and not all(map(_could_be_date, texts)):
        return "category"
    written = [cell for cell in texts if dates.parts(cell)]
    return "date" if most([*written, *(cell for cell in voters if isinstance(cell, datetime.date))]) else "category"


def _has_multiples(units: Collection[str]) -> bool:
    """Whether two are one unit in different sizes, such as W and kW, or mg and kg."""
    bases = [unit[1:] for unit in units if unit.startswith(_MULTIPLES) and 1 < len(unit) <= 4]
    return any(base in units or bases.count(base) > 1 for base in bases)


def unit_of(column: Cells) -> str:
    """The one unit of a column of numbers. Only a zero or an amount of money may leave it out."""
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
    """A spread that is only the rounding of numbers of this size is none."""
    return spread if spread > 1e-15 * size + 1e-30 else 1.0


def _measured(column: Cells, formats: Formats, training: NDArray[np.bool_], kind: Kind) -> Column | None:
    try:
        if kind == "number":
            fitted = Column(column.name, kind, unit=unit_of(column))
        else:
            fitted = Column(column.name, kind, first_year=_first_year(column, formats))
        values = column.read(fitted.reader(formats, column.place))[training]
    except FewstepError as error:
        raise FewstepError(f"{error} If the column is not of {kind}s, name it in --categorical or --ignore.") from None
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


def _first_year(column: Cells, formats: Formats) -> int | None:
    """Checks that the column's dates have one reading, and gives their century."""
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
        formats.day_first(column.place)
    except FewstepError as error:
        raise FewstepError(f"{column.title}: {error}.") from None
    return first_year


def _category(column: Cells, training: NDArray[np.bool_], declared: bool) -> Column | None:
    """The user has `declared` some columns to be categories, whatever they look like."""
    cased = letter_case.cased_names(cells.text(cell) for cell in column.distinct if not cells.is_absent(cell))
    if not declared:
        quantities.refuse(column, numbered_names=True, advice=_NOT_CATEGORY)
    filled = {cell: count for cell, count in column.counts(training).items() if not cells.is_absent(cell)}
    counts = Counter[str]()
    for cell, count in filled.items():
        key = cells.key(name := cells.text(cell))
        counts[cells.tidy(name) if key in cased else key] += count
    common = sorted((level for level, count in counts.items() if count > 1), key=lambda level: (-counts[level], level))
    levels = tuple(sorted(common[:MAX_LEVELS]))
    covered = sum(counts[level] for level in levels) / max(1, counts.total())
    if covered >= _LEAST_COVERED:
        if cased and not declared and not any(map(letter_case.are_genotypes, cased.values())):
            raise letter_case.unclear(column.title, min(cased.values()), ", or name the column in --categorical")
        return Column(column.name, "category", levels=levels, others=1 - covered >= _OFTEN)
    if 2 * counts.total() >= training.sum() and not _are_identifiers(counts):
        cell = max(filled, key=lambda each: len(cells.text(each)))
        stored = " If they are numbers, store them as numbers." if column.held.table.typed else ""
        raise FewstepError(
            f"{column.title} has {len(counts):,} different values in {counts.total():,} training rows, such as "
            f"{cells.text(cell)[:60]!r} in row {column.first_row(cell).number}. A model learns from numbers, dates and "
            f"categories that repeat, and not from free text.{stored} Recode the column, or name it in --ignore."
        )
    reason = "whose values hardly repeat" if counts else "which is empty"
    log.warning("Leaving out the column %r, %s in the training rows.", column.name, reason)
    return None


def _are_identifiers(counts: Mapping[str, int]) -> bool:
    """Codes such as A-0413, of which nearly every row has its own. Text in Chinese has no spaces either."""
    codes = all(name.isascii() and _IDENTIFIER.fullmatch(name) for name in counts)
    return codes and 2 * len(counts) >= sum(counts.values())
