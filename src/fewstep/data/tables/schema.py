"""A table's schema: each column's kind and fitted scaling, and the encoding of rows for a model."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fewstep.data.tables import cells, dates
from fewstep.data.tables.cells import Cell
from fewstep.data.tables.table import Table
from fewstep.data.tables.table_formats import Formats, Range, Spelling
from fewstep.errors import FewstepError

Kind = Literal["number", "date", "category"]
REACH = 10.0  # standard deviations from the mean, past which a value counts as extreme
_LARGE_OFFSET = 1e4  # times the spread. Past it, float32's rounding nears a thousandth of the spread


def has_large_offset(offset: float, spread: float) -> bool:
    return abs(offset) > _LARGE_OFFSET * spread


def digits(value: float, spread: float, wanted: int) -> int:
    """Return how many significant digits `value` needs to show about `wanted` digits of `spread`."""
    return min(17, wanted + math.ceil(math.log10(max(1, abs(value) / spread))))


@dataclass(frozen=True)
class Column:
    """One feature column. The fields after `levels` default to the behaviour of format version 1."""

    name: str
    kind: Kind
    mean: float = 0.0
    scale: float = 1.0
    gaps: bool = False  # it had missing values in training, so their presence is a feature
    levels: tuple[str, ...] = ()  # a category's values, in lower case unless only case tells them apart
    low: float | None = None  # the least and the greatest value in training
    high: float | None = None
    unit: str = ""
    first_year: int | None = None  # the first of the hundred years that two digits stand for
    others: bool = True  # training often met values that are not among `levels`, so the model has learned from them

    @property
    def width(self) -> int:
        return len(self.levels) if self.kind == "category" else 2 if self.gaps else 1

    @property
    def limits(self) -> tuple[float, float]:
        """The range of values that a model accepts: those near the mean, or near the range seen in training."""
        low, high = self.mean - REACH * self.scale, self.mean + REACH * self.scale
        if self.low is None or self.high is None:
            return low, high
        span = self.high - self.low
        return min(low, self.low - span), max(high, self.high + span)

    def shown(self, value: float) -> str:
        """Format one of the column's values, to about a hundredth of its spread."""
        return dates.shown(value) if self.kind == "date" else f"{value:.{digits(value, self.scale, 3)}g}"

    def reader(self, formats: Formats, index: int) -> Callable[[Cell], float]:
        """Return a function from a cell to its number, or to its index in `levels`. An unknown level gives NaN."""
        if self.kind == "number":
            trained = None if self.low is None or self.high is None else (self.low, self.high)
            return lambda cell: formats.number(cell, index, self.unit, trained)
        if self.kind == "date":
            first_year = dates.year_of(self.mean) - 49 if self.first_year is None else self.first_year
            return lambda cell: formats.date(cell, index, first_year)
        known = {cells.tidy(level): at for at, level in enumerate(self.levels)}
        cased = {cells.key(level) for level in self.levels if level != level.casefold()}

        @functools.lru_cache(1024, typed=True)
        def level(cell: Cell) -> float:
            key = cells.key(name := cells.text(cell))
            if (found := known.get(cells.tidy(name) if key in cased else key)) is None and cells.is_typed_number(cell):
                found = next((at for at, each in enumerate(self.levels) if cells.same_name(cell, each)), None)
            return math.nan if found is None else found

        return level


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]  # in the order of their names, so that the table's own order does not matter
    target: str
    task: str = ""
    target_scale: float | None = None  # a numeric target's spread about its task's mean. None for classes
    classes: tuple[str, ...] = ()  # the classes that all tasks share
    spelling: Spelling = field(default_factory=Spelling)  # of the training table
    target_unit: str = ""
    target_range: Range | None = None  # in training
    version: int = 1  # 1 was trained on numbers clipped at `REACH`, and kept the Unicode form of its groups' names
    time: str = ""  # the one of `columns` that orders a task's rows

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Schema":
        columns = tuple(Column(**{**column, "levels": tuple(column["levels"])}) for column in record["columns"])
        tuples = {"columns": columns, "classes": tuple(record["classes"]), "spelling": Spelling(*record["spelling"])}
        target_range = tuple(record.get("target_range") or ()) or None
        return cls(**{**record, **tuples, "target_range": target_range})

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def target_centre(self) -> float:
        """The middle of a numeric target's range."""
        return sum(self.target_range or ()) / 2

    @property
    def dtype(self) -> torch.dtype:
        """The type that holds the numbers precisely enough before they are scaled."""
        return torch.float64 if any(has_large_offset(c.mean, c.scale) for c in self.columns) else torch.float32

    def shared_class(self, label: str) -> str | None:
        """Return the one of `classes` that a label spells, if any."""
        if label in self.classes:
            return label
        found = [name for name in self.classes if cells.same_name(label, name)]
        found = [name for name in found if cells.tidy(name) == cells.tidy(label)] or found
        if found[1:]:
            raise FewstepError(f"{label!r} could be the class {found[0]!r} or {found[1]!r}. Spell it as in training")
        return found[0] if found else None

    def places(self, table: Table) -> list[int]:
        return [table.require(name, "The model was trained with it: add it, even if empty.") for name in self.names]


class Encoder(nn.Module):
    """Encodes (rows, columns), as the columns' readers give them, as (rows, width). A missing number takes the mean.

    Past `REACH` a scaled number grows as a logarithm, so a long tail keeps its order and cannot swamp the rest.
    """

    number_at: Tensor
    gap_at: Tensor
    level_at: Tensor
    level: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self._clips, self._float64 = schema.version == 1, schema.dtype == torch.float64
        numbers = [(at, column) for at, column in enumerate(schema.columns) if column.kind != "category"]
        levels = [(at, level) for at, column in enumerate(schema.columns) for level in range(len(column.levels))]
        for name, values, dtype in (
            ("number_at", [at for at, _ in numbers], torch.int64),
            ("gap_at", [at for at, column in numbers if column.gaps], torch.int64),
            ("level_at", [at for at, _ in levels], torch.int64),
            ("level", [level for _, level in levels], schema.dtype),
            ("mean", [column.mean for _, column in numbers], schema.dtype),
            ("scale", [column.scale for _, column in numbers], schema.dtype),
        ):
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        if len(self.number_at):
            scaled = (x.index_select(1, self.number_at) - self.mean) / self.scale
            scaled = torch.where(scaled.isnan(), 0.0, scaled)
            near = scaled.clamp(-REACH, REACH)
            parts.append(near if self._clips else near + scaled.sign() * (scaled - near).abs().log1p())
        if len(self.gap_at):
            parts.append(x.index_select(1, self.gap_at).isnan().to(x.dtype))
        if len(self.level_at):
            parts.append((x.index_select(1, self.level_at) == self.level).to(x.dtype))
        encoded = torch.cat(parts, 1)
        return encoded.float() if self._float64 else encoded
