"""A table as named columns and rows of cells, whatever it came from. Rows are read as they are needed."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from fewstep.data.tables import cells
from fewstep.data.tables.cells import Cell
from fewstep.errors import FewstepError, did_you_mean

MAX_COLUMNS = 10_000
MAX_CELLS = 50_000_000  # for a table that is held in memory
_SAMPLE_CELLS = 200_000


class Row(NamedTuple):
    number: int  # among the rows of data, from 1
    line: int | None  # in the file
    values: Sequence[Cell]

    @property
    def cells(self) -> list[str]:
        """The values as text, for columns of names."""
        return [cells.text(value) for value in self.values]


class Table:
    """Named columns and a source of rows. Each call of `rows` starts again from the first.

    Args:
        count: counts the rows without holding them. It may stop once it is past its argument.
        separator: that of a text file, or "" for a source whose values have types.
        categorical: the columns that a typed source declares as categories, whatever their values are.
    """

    def __init__(
        self,
        name: str,
        columns: Sequence[str],
        rows: Callable[[], Iterator[Row]],
        count: Callable[[int], int],
        separator: str = "",
        categorical: Collection[str] = (),
    ) -> None:
        if len(columns) > MAX_COLUMNS:
            raise FewstepError(f"{name} has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}. Remove some.")
        self.name = name
        self.columns = list(columns)
        self.rows = rows
        self.separator = separator
        self.categorical = categorical
        self._count = count

    @property
    def typed(self) -> bool:
        return not self.separator

    def find(self, name: str) -> int | None:
        """Return a column's index by name. Case and spacing matter only if two columns differ in nothing else."""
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

    def checked_rows(self) -> Iterator[Row]:
        """Yield and check every row, for a caller that will hold them all. Too large a table is refused first."""
        most = MAX_CELLS // max(1, len(self.columns))
        if self._count(most) > most:
            raise FewstepError(f"{self.name} has over {MAX_CELLS:,} cells, the limit. Remove some rows or columns.")
        row = None
        for row in self.rows():
            self.check(row)
            yield row
        if row is None:
            raise FewstepError(f"{self.name} has a header and no rows. Give a table that holds examples.")

    def whole(self) -> list[Row]:
        return list(self.checked_rows())

    def complete_rows(self) -> Iterator[Row]:
        """Yield the rows that have a cell for each column."""
        return (row for row in self.rows() if len(row.values) == len(self.columns))

    def sample(self) -> list[Row]:
        """Return the first complete rows."""
        return list(itertools.islice(self.complete_rows(), max(100, _SAMPLE_CELLS // max(1, len(self.columns)))))

    def where(self, row: Row, column: int | None = None) -> str:
        line = f" (line {row.line})" if row.line else ""
        return f"{self.name}, row {row.number}{line}" + ("" if column is None else f", column {self.columns[column]!r}")

    def check(self, row: Row) -> None:
        if self.typed:
            return
        if len(row.values) != len(self.columns):
            raise FewstepError(
                f"{self.where(row)} has {len(row.values)} cell(s), and the header has {len(self.columns)}. Give it one "
                "for each column, put quotes around a cell that holds the separator, or remove the row."
            )
        if not cells.is_text(cast(Sequence[str], row.values)):
            raise FewstepError(f"{self.where(row)} holds bytes that are not text. Save the table as CSV UTF-8.")


def from_records(records: Iterable[Mapping[Any, Any]]) -> Table:
    held = list(records)
    columns = list(dict.fromkeys(name for record in held for name in record))

    def rows() -> Iterator[Row]:
        return typed_rows([record.get(name) for name in columns] for record in held)

    return Table("The data", [str(name) for name in columns], rows, lambda _: len(held))


def from_frame(frame: Any) -> Table:
    """Wrap a pandas data frame. A named index counts as a column."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)

    def rows() -> Iterator[Row]:
        return typed_rows(frame.itertuples(index=False, name=None))

    return Table("The data", [str(name) for name in frame.columns], rows, lambda _: len(frame))


def typed_rows(records: Iterable[Iterable[Any]]) -> Iterator[Row]:
    return (Row(n, None, [cells.from_value(value) for value in record]) for n, record in enumerate(records, 1))
