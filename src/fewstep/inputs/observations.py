"""The observations that an adapted policy reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fewstep.data.tables.schema import Column, Schema
from fewstep.errors import FewstepError
from fewstep.inputs.format import Item
from fewstep.inputs.tables.format import TableFormat


@dataclass(frozen=True)
class ObservationFormat(TableFormat):
    """A table with the columns o1, o2, …, which have no limits and no missing values."""

    name = "observations"
    bounded = False

    @classmethod
    def of_size(cls, size: int) -> Self:
        return cls(Schema(tuple(Column(f"o{place + 1}", "number") for place in range(size)), target="action"))

    def read(self, inputs: Any) -> Iterator[Item]:
        for name, values in super().read(inputs):
            whole = isinstance(values, FewstepError) or np.isfinite(values).all()
            yield name, values if whole else FewstepError(f"Row {name} lacks a value. A policy needs all of them.")
