"""A whole table in memory, column by column, so that each distinct cell is interpreted once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data.tables.cells import Cell
from fewstep.data.tables.table import Row, Table
from fewstep.errors import FewstepError

_BATCH_CELLS = 100_000


class InMemoryTable:
    """A table in memory. Text is stored joined, so it takes about as much room as in the file.

    `rows` holds the indices of the rows in use. With `only`, just that column is held.
    """

    def __init__(self, table: Table, only: int | None = None) -> None:
        self.table = table
        self._batches: list[list[Any]] = [[] for _ in table.columns]
        lines, rows = [], table.checked_rows()
        while batch := list(itertools.islice(rows, _BATCH_CELLS // max(1, len(table.columns)))):
            lines.append(np.array([row.line or 0 for row in batch]))
            for index, values in enumerate(zip(*(row.values for row in batch), strict=True)):
                if only in (None, index):  # `Table.check` has refused any NUL
                    self._batches[index].append(values if table.typed else "\0".join(values))
        self._lines = np.concatenate(lines)
        self.rows: NDArray[np.int64] = np.arange(len(self._lines))

    def column(self, index: int) -> "ColumnCells":
        """Return a column's cells in the rows in use."""
        batches: Iterator[Sequence[Cell]] = (b if self.table.typed else b.split("\0") for b in self._batches[index])
        used = np.zeros(len(self._lines), bool)
        used[self.rows] = True
        numbers: dict[Cell, int] = {}
        kept = itertools.compress(itertools.chain.from_iterable(batches), used.tolist())
        codes = np.fromiter((numbers.setdefault(cell, len(numbers)) for cell in kept), np.int64, len(self.rows))
        return ColumnCells(self, index, list(numbers), codes)

    def row(self, index: int) -> Row:
        """Return the number and the line of a row in use, without its values."""
        return Row(int(self.rows[index]) + 1, int(self._lines[self.rows[index]]) or None, ())


@dataclass(frozen=True)
class ColumnCells:
    """One column. The cell of row i is `distinct[codes[i]]`."""

    loaded: InMemoryTable
    index: int
    distinct: list[Cell]
    codes: NDArray[np.int64]

    @property
    def name(self) -> str:
        return self.loaded.table.columns[self.index]

    @property
    def title(self) -> str:
        return f"{self.loaded.table.name}, column {self.name!r}"

    def counts(self, rows: NDArray[np.bool_] | None = None) -> dict[Cell, int]:
        """Count each distinct cell, in all rows or in the given ones."""
        counts = np.bincount(self.codes if rows is None else self.codes[rows], minlength=len(self.distinct))
        return {cell: count for cell, count in zip(self.distinct, counts.tolist(), strict=True) if count}

    def first_row(self, cell: Cell) -> Row:
        return self.loaded.row(int(np.argmax(self.codes == self.distinct.index(cell))))

    def where(self, cell: Cell) -> str:
        return self.loaded.table.where(self.first_row(cell), self.index)

    def read(self, reader: Callable[[Cell], float], remedy: str = "") -> NDArray[np.float64]:
        """Apply `reader` to each row's cell. An error is raised again with the cell's location and `remedy`."""
        values = np.empty(len(self.distinct))
        for code, cell in enumerate(self.distinct):
            try:
                values[code] = reader(cell)
            except FewstepError as error:
                raise FewstepError(f"{self.where(cell)}: {error}. {remedy}".rstrip()) from None
        return values[self.codes]
