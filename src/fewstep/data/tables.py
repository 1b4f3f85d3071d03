"""A table as named columns and rows of text, whatever file it came from. Rows are read as they are needed."""

import datetime
import functools
import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from fewstep.data import cells
from fewstep.errors import FewstepError, did_you_mean

log = logging.getLogger("fewstep")

T = TypeVar("T")
MAX_COLUMNS = 10_000
MAX_CELLS = 50_000_000  # of a table that is held whole
_SAMPLE_CELLS = 200_000


class Row(NamedTuple):
    number: int  # among the rows of data, from 1
    line: int | None  # in the file
    cells: Sequence[str]


class Spelling(NamedTuple):
    decimal: str | None = None
    day_first: bool | None = None


class Table:
    """`rows` starts afresh at each call. With `typed`, numbers were not text in the file, so a point is decimal."""

    def __init__(self, name: str, columns: Sequence[str], rows: Callable[[], Iterator[Row]], typed: bool) -> None:
        if len(columns) > MAX_COLUMNS:
            raise FewstepError(f"{name} has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}. Remove some.")
        self.name = name
        self.columns = list(columns)
        self.rows = rows
        self.otherwise = Spelling()  # for cells that could be read in two ways, if no other cell decides
        self._typed = typed
        self._noticed: set[int] = set()
        self._day_first: dict[int, bool | None] = {}

    def find(self, name: str) -> int | None:
        """The column of this name. Letter case and spacing count only where two columns differ in nothing else."""
        found = [index for index, column in enumerate(self.columns) if column == name]
        found = found or [index for index, column in enumerate(self.columns) if cells.key(column) == cells.key(name)]
        if len(found) > 1:
            raise FewstepError(f"{self.name} has {len(found)} columns named {name!r}. Rename or remove all but one.")
        return found[0] if found else None

    def require(self, name: str, remedy: str) -> int:
        if (index := self.find(name)) is None:
            listed = ", ".join(self.columns[:30]) + (", …" if self.columns[30:] else "")
            raise FewstepError(
                f"{self.name} has no column {name!r}.{did_you_mean(name, self.columns)} {remedy} It has: {listed}."
            )
        return index

    def whole(self) -> list[Row]:
        most = MAX_CELLS // len(self.columns)
        rows = list(itertools.islice(self.rows(), most + 1))
        if len(rows) > most:
            raise FewstepError(f"{self.name} has over {MAX_CELLS:,} cells, the limit. Remove some rows or columns.")
        if not rows:
            raise FewstepError(f"{self.name} has a header and no rows. Give a table that holds examples.")
        for row in rows:
            self.check(row)
        return rows

    def sample(self) -> list[Row]:
        """The first rows that are whole."""
        first = itertools.islice(self.rows(), max(100, _SAMPLE_CELLS // len(self.columns)))
        return [row for row in first if len(row.cells) == len(self.columns)]

    def where(self, row: Row) -> str:
        return f"{self.name}, row {row.number}" + (f" (line {row.line})" if row.line else "")

    def check(self, row: Row) -> None:
        if len(row.cells) != len(self.columns):
            raise FewstepError(
                f"{self.where(row)} has {len(row.cells)} cell(s), and the header has {len(self.columns)}. Give it one "
                "for each column, put quotes around a cell that holds the separator, or remove the row."
            )
        if not cells.is_text(row.cells):
            raise FewstepError(f"{self.where(row)} is not text in UTF-8. Save the table as CSV UTF-8.")

    def value(self, row: Row, column: int, kind: str = "number") -> float:
        """A cell as a "number", or a "date" in days since 1970. NaN if it is missing."""
        cell = row.cells[column]
        if cells.is_missing(cell):
            return math.nan
        try:
            if kind == "date":
                return cells.date(cell, lambda: self._order_for(column))
            return cells.number(cell, lambda: self._mark_for(row, column))
        except FewstepError as error:
            raise FewstepError(f"{self.where(row)}, column {self.columns[column]!r}: {error}.") from None

    def spelling(self, numbers: Collection[int], dates: Collection[int]) -> Spelling:
        """What these columns show."""
        orders = _agreed(map(self._own_order, dates))
        return Spelling(None if self._typed else _agreed(self._marks[column] for column in numbers), orders)

    @functools.cached_property
    def _marks(self) -> list[str | None]:
        """The decimal mark that each column shows."""
        rows, columns = self.sample(), range(len(self.columns))
        return [next(filter(None, (cells.decimal_mark(row.cells[at]) for row in rows)), None) for at in columns]

    def _mark_for(self, row: Row, column: int) -> str | None:
        if mark := "." if self._typed else self._marks[column]:
            return mark
        mark, cell = _agreed(self._marks) or self.otherwise.decimal, row.cells[column]
        if mark and mark not in cell and column not in self._noticed:
            self._noticed.add(column)
            text = "%s, column %r: %r is read as thousands, since other numbers have the decimal mark %r."
            log.warning(text, self.where(row), self.columns[column], cell, mark)
        return mark

    def _own_order(self, column: int) -> bool | None:
        if column not in self._day_first:
            readings = (cells.date_readings(row.cells[column]) for row in self.rows() if column < len(row.cells))
            self._day_first[column] = next((next(iter(each)) for each in readings if len(each) == 1), None)
        return self._day_first[column]

    def _order_for(self, column: int) -> bool | None:
        return self.otherwise.day_first if (own := self._own_order(column)) is None else own


def _agreed(votes: Iterable[T | None]) -> T | None:
    cast = set(votes) - {None}
    return cast.pop() if len(cast) == 1 else None


def from_records(records: Iterable[Mapping[Any, Any]]) -> Table:
    records = list(records)
    columns = list(dict.fromkeys(name for record in records for name in record))

    def rows() -> Iterator[Row]:
        return (Row(n, None, [as_cell(record.get(name)) for name in columns]) for n, record in enumerate(records, 1))

    return Table("The data", [str(name) for name in columns], rows, typed=True)


def as_cell(value: object) -> str:
    """A typed value as a CSV file would hold it. A column of whole numbers with a gap is usually stored as floats."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return value.isoformat() if isinstance(value, datetime.date) else str(value).strip()
