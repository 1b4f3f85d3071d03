"""A table's columns as a model takes them: what kind each is, and the scaling that training fitted."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fewstep.data import cells
from fewstep.data.tables import Row, Spelling, Table
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

Kind = Literal["number", "date", "category"]
MAX_LEVELS = 100
CLIP = 10.0  # standard deviations, so that one slip of the finger cannot swamp a prediction
_VOTERS = 2000
_WITH_UNIT = re.compile(r"[-+<>]?\d[\d.,':]* ?\D{0,8}")


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    mean: float = 0.0
    scale: float = 1.0
    gaps: bool = False  # it had missing values in training, so their presence is a feature
    levels: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.levels) if self.kind == "category" else 1 + self.gaps


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]  # in the order of their names, so that the table's own order does not matter
    target: str
    task: str = ""
    target_scale: float | None = None  # of a number, about its task's mean. None for classes
    classes: tuple[str, ...] = ()  # those that every task shares
    spelling: Spelling = field(default_factory=Spelling)  # of the training table

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Schema":
        columns = tuple(Column(**{**column, "levels": tuple(column["levels"])}) for column in record["columns"])
        tuples = {"columns": columns, "classes": tuple(record["classes"]), "spelling": Spelling(*record["spelling"])}
        return cls(**{**record, **tuples})

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def reader(self, table: Table) -> Callable[[Row], list[float]]:
        """A function from a row to a number for each column: a category's is its place in `levels`, or NaN."""
        places = [table.require(name, "The model was trained with it: add it, even if empty.") for name in self.names]
        levels = [{cells.key(level): at for at, level in enumerate(column.levels)} for column in self.columns]
        noticed: set[str] = set()

        def level(row: Row, place: int, column: Column, known: Mapping[str, int]) -> float:
            cell = row.cells[place]
            if (found := known.get(cells.key(cell))) is None and not cells.is_missing(cell):
                if column.name not in noticed:
                    text = "%s, column %r: %r was rare or absent in training. Such values count as missing."
                    log.warning(text, table.where(row), column.name, cell[:60])
                noticed.add(column.name)
            return math.nan if found is None else found

        def read(row: Row) -> list[float]:
            table.check(row)
            return [
                level(row, place, column, known) if column.kind == "category" else table.value(row, place, column.kind)
                for place, column, known in zip(places, self.columns, levels, strict=True)
            ]

        return read


class Encoder(nn.Module):
    """(rows, columns), as `Schema.reader` gives them → (rows, width). A missing number takes the mean."""

    number_at: Tensor
    gap_at: Tensor
    level_at: Tensor
    level: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        numbers = [(at, column) for at, column in enumerate(schema.columns) if column.kind != "category"]
        levels = [(at, level) for at, column in enumerate(schema.columns) for level in range(len(column.levels))]
        for name, values, dtype in (
            ("number_at", [at for at, _ in numbers], torch.int64),
            ("gap_at", [at for at, column in numbers if column.gaps], torch.int64),
            ("level_at", [at for at, _ in levels], torch.int64),
            ("level", [level for _, level in levels], torch.float32),
            ("mean", [column.mean for _, column in numbers], torch.float32),
            ("scale", [column.scale for _, column in numbers], torch.float32),
        ):
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        if len(self.number_at):
            scaled = (x.index_select(1, self.number_at) - self.mean) / self.scale
            parts.append(torch.where(scaled.isnan(), 0.0, scaled).clamp(-CLIP, CLIP))
        if len(self.gap_at):
            parts.append(x.index_select(1, self.gap_at).isnan().to(x.dtype))
        if len(self.level_at):
            parts.append((x.index_select(1, self.level_at) == self.level).to(x.dtype))
        return torch.cat(parts, 1)


def kind_of(rows: Sequence[Row], place: int) -> Kind:
    """What most of a column's cells are. The others are then mistakes, and not categories."""
    filled = [row.cells[place] for row in rows if not cells.is_missing(row.cells[place])]
    voters = filled[:: 1 + len(filled) // _VOTERS]
    if 2 * sum(map(cells.is_number, voters)) > len(voters):
        return "number"
    return "date" if 2 * sum(bool(cells.date_readings(cell)) for cell in voters) > len(voters) else "category"


def fit_columns(
    table: Table, rows: Sequence[Row], skipped: Collection[int], categorical: Collection[int]
) -> tuple[Column, ...]:
    """The feature columns, scaled on these rows."""
    columns = []
    for place, name in sorted(enumerate(table.columns), key=lambda pair: (cells.key(pair[1]), pair[1])):
        if place in skipped or not name:  # an unnamed column is an index
            continue
        table.find(name)
        kind = "category" if place in categorical else kind_of(rows, place)
        column = _category(name, rows, place) if kind == "category" else _number(table, rows, place, kind)
        if column.width:
            columns.append(column)
        else:
            log.warning("Leaving out the column %r, in which no value comes twice in the training rows.", name)
    if not columns:
        raise FewstepError(f"{table.name} has no column left to predict from. Add some, or --ignore fewer.")
    return tuple(columns)


def _number(table: Table, rows: Sequence[Row], place: int, kind: Kind) -> Column:
    try:
        values = np.sort([table.value(row, place, kind) for row in rows])  # so that sums round alike in any row order
    except FewstepError as error:
        raise FewstepError(f"{error} If the column is not of {kind}s, name it in --categorical or --ignore.") from None
    present = values[~np.isnan(values)]
    mean, spread = float(present.mean()), float(present.std())
    return Column(
        table.columns[place],
        kind,
        mean,
        spread if spread > 1e-7 * abs(mean) + 1e-30 else 1.0,
        len(present) < len(values),
    )


def _category(name: str, rows: Sequence[Row], place: int) -> Column:
    counts = Counter(cells.key(row.cells[place]) for row in rows if not cells.is_missing(row.cells[place]))
    common = sorted((level for level, count in counts.items() if count > 1), key=lambda level: (-counts[level], level))
    if 2 * sum(bool(_WITH_UNIT.fullmatch(level)) for level in counts) > len(counts) > 10:
        log.warning("The column %r is read as categories. If it holds numbers, write them without units.", name)
    return Column(name, "category", levels=tuple(sorted(common[:MAX_LEVELS])))
