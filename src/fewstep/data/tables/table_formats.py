"""Reading a table's numbers and dates. A column has one decimal mark, one unit and one order of day and month."""

import functools
import logging
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeVar

from fewstep.data.tables import cells, dates
from fewstep.data.tables.cells import Cell
from fewstep.data.tables.table import Row, Table
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

T = TypeVar("T")
Range = tuple[float, float]

_MARGIN = 0.02  # a value within this share of the training range's width counts as inside it


class Spelling(NamedTuple):
    decimal: str | None = None
    day_first: bool | None = None


class Formats:
    """Reads the numbers and dates of one table.

    An ambiguous cell is decided by the table's other cells, which are searched only when one is met, or else by the
    `trained` spelling. Errors do not include the cell's location.
    """

    def __init__(self, table: Table, trained: Spelling) -> None:
        self.table = table
        self._trained = trained
        self._warned: set[int] = set()
        self._orders: dict[int, dict[bool, Row]] = {}

    def number(self, cell: Cell, column: int, unit: str, trained: Range | None = None) -> float:
        """Read a number, or NaN if it is missing. The cell may omit the column's `unit`, but may not have another.

        If only one of the cell and the column has a percent sign, the `trained` range decides what is meant.
        """
        if isinstance(cell, str) and unit not in ("%", cells.CLOCK) and cells.is_plain(cell):
            return float(cell)
        if cells.is_missing(cell):
            return math.nan
        value = cells.number(cell, lambda: self._mark_for(str(cell), column))
        found = cells.unit(cell) if isinstance(cell, str) else ""
        if {found, unit} == {"", "%"}:
            return _percent_or_fraction(cell, value, unit, trained) if value and trained else value
        if unit == cells.CLOCK and value and not found:
            raise FewstepError(f"{cells.text(cell)!r} is not a time, as the column was in training. Write it as 14:30")
        if not unit and found == cells.currency(cells.text(cell)):
            return value
        if found and cells.unit_key(found) != cells.unit_key(unit):
            expected = f"is in {unit}" if unit else "has no unit"
            raise FewstepError(
                f"{cell!r} is in {found}, and in training the column {expected}. Write it as in training"
            )
        return value

    def date(self, cell: Cell, column: int, first_year: int) -> float:
        """Read a date as days since 1970, or NaN if it is missing."""
        return math.nan if cells.is_missing(cell) else dates.days(cell, lambda: self._order_for(column), first_year)

    def spelling(self, numbers: Collection[int], days: Collection[int]) -> Spelling:
        """Return the decimal mark and the order of day and month that these columns agree on."""
        marks = () if self.table.typed else (mark for column in numbers for mark in self._marks[column])
        return Spelling(_unanimous(marks), _unanimous(map(self.day_first, days)))

    def day_first(self, column: int) -> bool | None:
        """Whether the column's dates start with the day, or None if they do not show it. Mixed orders are an error."""
        if column not in self._orders:
            proofs = self._orders[column] = {}
            for row in self.table.complete_rows():
                found = dates.parts(cell) if isinstance(cell := row.values[column], str) else None
                if found and found.day_first is not None:
                    proofs.setdefault(found.day_first, row)
        if len(proofs := self._orders[column]) > 1:
            raise FewstepError(
                f"{_cite(proofs[True], column)} starts with the day, and {_cite(proofs[False], column)} with the "
                "month. Write dates as YYYY-MM-DD"
            )
        return next(iter(proofs), None)

    def _order_for(self, column: int) -> bool | None:
        return self._trained.day_first if (found := self.day_first(column)) is None else found

    @functools.cached_property
    def _marks(self) -> list[dict[str, Row]]:
        """For each column, the first row that proves each decimal mark."""
        proofs: list[dict[str, Row]] = [{} for _ in self.table.columns]
        for row in self.table.complete_rows():
            for cell, proved in zip(row.values, proofs, strict=True):
                if not isinstance(cell, str):
                    continue
                informative = "," in cell or cell.count(".") > (1 if "." in proved else 0)
                if informative and (mark := cells.decimal_mark(cell)):
                    proved.setdefault(mark, row)
        return proofs

    def _mark_for(self, cell: str, column: int) -> str | None:
        if len(proofs := self._marks[column]) > 1:
            raise FewstepError(
                f"{cell!r} could be read in two ways, since {_cite(proofs['.'], column)} has a decimal point and "
                f"{_cite(proofs[','], column)} a decimal comma. Use one decimal mark in the column"
            )
        if proofs:
            return next(iter(proofs))
        mark = _unanimous(mark for each in self._marks for mark in each) or self._trained.decimal
        if mark is None:  # a spreadsheet separates by semicolons where the comma is decimal, and groups with points
            return "." if "." in cell and self.table.separator != ";" else None
        if mark not in cell and column not in self._warned:
            self._warned.add(column)
            text = "%s, column %r: %r is read as thousands, since other numbers have the decimal mark %r."
            log.warning(text, self.table.name, self.table.columns[column], cell, mark)
        return mark


def _percent_or_fraction(cell: Cell, value: float, unit: str, trained: Range) -> float:
    """Choose a reading by the training range: 2 among percentages is 2% or 200%, and 2% among numbers 2 or 0.02."""
    (low, high), readings = trained, (value / 100, value) if unit else (value * 100, value)
    margin = _MARGIN * (high - low)
    if len(likely := [each for each in readings if low - margin <= each <= high + margin]) == 1:
        return likely[0]
    one, other = (f"{100 * each:g}%" if unit else f"{each:g}" for each in readings)
    how = "with" if unit else "without"
    raise FewstepError(f"{cells.text(cell)!r} could be {one} or {other}. Write it {how} a percent sign, as in training")


def _cite(row: Row, column: int) -> str:
    return f"{row.values[column]!r} in row {row.number}"


def _unanimous(votes: Iterable[T | None]) -> T | None:
    cast = set(votes) - {None}
    return cast.pop() if len(cast) == 1 else None
