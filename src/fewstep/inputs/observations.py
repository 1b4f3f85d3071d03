"""The observations that an adapted policy reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fewstep.data.tables.schema import Column, Schema
from fewstep.data.tables.table import Row, Table
from fewstep.errors import FewstepError
from fewstep.inputs.tables.format import TableFormat


@dataclass(frozen=True)
class ObservationFormat(TableFormat):
    """A table with the columns o1, o2, …, which have no limits and no missing values."""

    name = "observations"
    bounded = False

    @classmethod
    def of_size(cls, size: int) -> Self:
        return cls(Schema(tuple(Column(f"o{place + 1}", "number") for place in range(size)), target="action"))

    def _row_reader(self, table: Table) -> Callable[[Row], list[float]]:
        read = super()._row_reader(table)

        def read_whole(row: Row) -> list[float]:
            if not np.isfinite(values := read(row)).all():
                raise FewstepError(f"Row {row.number} lacks a value. A policy needs all of them.")
            return values

        return read_whole
