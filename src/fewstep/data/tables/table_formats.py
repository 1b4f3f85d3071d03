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

_MARGIN = 0.02  # of a range's width. A value so near it could well have come in training


class Spelling(NamedTuple):
    decimal: str | None = None
    day_first: bool | None = None


class Formats:
    """`trained` decides a cell that could be read in two ways, if no other cell of this table does.

    The table is searched for deciding cells only when such a cell is met. Errors do not say where their cell is.
    """

    def __init__(self, table: Table, trained: Spelling) -> None:
        self.table = table
        self._trained = trained
        self._noticed: set[int] = set()
        self._orders: dict[int, dict[bool, Row]] = {}

    def number(self, cell: Cell, column: int, unit: str, trained: Range | None = None) -> float:
        """NaN if it is missing. It may leave out the column's `unit`, but may not have another.

        The `trained` range decides what is meant where only one of the cell and the column has a percent sign.
        """
        if isinstance(cell, str) and unit not in ("%", cells.CLOCK) and cells.is_plain(cell):
            return float(cell)
        if cells.is_missing(cell):
            return math.nan
        value = cells.number(cell, lambda: self._mark_for(str(cell), column))
        own = cells.unit(cell) if isinstance(cell, str) else ""
        if {own, unit} == {"", "%"}:
            return _percent_or_fraction(cell, value, unit, trained) if value and trained else value
        if unit == cells.CLOCK and value and not own:
            raise FewstepError(f"{cells.text(cell)!r} is not a time, as the column was in training. Write it as 14:30")
        if not unit and own == cells.currency(cells.text(cell)):
            return value
        if own and cells.unit_key(own) != cells.unit_key(unit):
            expected = f"is in {unit}" if unit else "has no unit"
            raise FewstepError(f"{cell!r} is in {own}, and in training the column {expected}. Write it as in training")
        return value

    def date(self, cell: Cell, column: int, first_year: int) -> float:
        """Days since 1970, or NaN if it is missing."""
        return math.nan if cells.is_missing(cell) else dates.days(cell, lambda: self._order_for(column), first_year)

    def spelling(self, numbers: Collection[int], days: Collection[int]) -> Spelling:
        """What these columns show."""
        marks = () if self.table.typed else (mark for column in numbers for mark in self._marks[column])
        return Spelling(_agreed(marks), _agreed(map(self.day_first, days)))

    def day_first(self, column: int) -> bool | None:
        """The order that the column's own dates prove. It is an error if they prove both."""
        if column not in self._orders:
            proofs = self._orders[column] = {}
            for row in self.table.complete_rows():
                found = dates.parts(cell) if isinstance(cell := row.values[column], str) else None
                if found and found.day_first is not None:
                    proofs.setdefault(found.day_first, row)
        if len(proofs := self._orders[column]) > 1:
            raise FewstepError(
                f"{_cited(proofs[True], column)} starts with the day, and {_cited(proofs[False], column)} with the "
                "month. Write dates as YYYY-MM-DD"
            )
        return next(iter(proofs), None)

    def _order_for(self, column: int) -> bool | None:
        return self._trained.day_first if (own := self.day_first(column)) is None else own

    @functools.cached_property
    def _marks(self) -> list[dict[str, Row]]:
        """For each column, the first row that proves each decimal mark."""
        proofs: list[dict[str, Row]] = [{} for _ in self.table.columns]
        for row in self.table.complete_rows():
            for cell, proved in zip(row.values, proofs, strict=True):
                if not isinstance(cell, str):
                    continue
                open_question = "," in cell or cell.count(".") > ("." in proved)
                if open_question and (mark := cells.decimal_mark(cell)):
                    proved.setdefault(mark, row)
        return proofs

    def _mark_for(self, cell: str, column: int) -> str | None:
        if len(proofs := self._marks[column]) > 1:
            raise FewstepError(
                f"{cell!r} could be read in two ways, since {_cited(proofs['.'], column)} has a decimal point and "
                f"{_cited(proofs[','], column)} a decimal comma. Use one decimal mark in the column"
            )
        if proofs:
            return next(iter(proofs))
        mark = _agreed(mark for each in self._marks for mark in each) or self._trained.decimal
        if mark is None:  # a spreadsheet separates by semicolons where the comma is decimal, and groups with points
            return "." if "." in cell and self.table.separator != ";" else None
        if mark not in cell and column not in self._noticed:
            self._noticed.add(column)
            text = "%s, column %r: %r is read as thousands, since other numbers have the decimal mark %r."
            log.warning(text, self.table.name, self.table.columns[column], cell, mark)
        return mark


def _percent_or_fraction(cell: Cell, value: float, unit: str, trained: Range) -> float:
    """2 among percentages is 2% or 200%, and 2% among plain numbers is 2 or 0.02."""
    (low, high), readings = trained, (value / 100, value) if unit else (value * 100, value)
    margin = _MARGIN * (high - low)
    if len(likely := [each for each in readings if low - margin <= each <= high + margin]) == 1:
        return likely[0]
    one, other = (f"{100 * each:g}%" if unit else f"{each:g}" for each in readings)
    how = "with" if unit else "without"
    raise FewstepError(f"{cells.text(cell)!r} could be {one} or {other}. Write it {how} a percent sign, as in training")


def _cited(row: Row, column: int) -> str:
    return f"{row.values[column]!r} in row {row.number}"


def _agreed(votes: Iterable[T | None]) -> T | None:
    cast = set(votes) - {None}
    return cast.pop() if len(cast) == 1 else None
