"""How an adapted model reads a table's rows, and brings them to the form that its training had."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fewstep.data.images.sources import SUFFIXES
from fewstep.data.seen import Seen
from fewstep.data.tables import cells, letter_case
from fewstep.data.tables.cells import Cell
from fewstep.data.tables.row_identities import identify_rows
from fewstep.data.tables.schema import Column, Encoder, Schema
from fewstep.data.tables.table import Row, Table, from_frame, from_records
from fewstep.data.tables.table_files import open_table
from fewstep.data.tables.table_formats import Formats
from fewstep.errors import FewstepError, option
from fewstep.inputs.format import InputFormat, Item, Kept, read_files
from fewstep.inputs.support import Support
from fewstep.inputs.tables.support import is_blank, labelled_rows, named_task, new_levels, widened_limits

log = logging.getLogger("fewstep")

OTHER = -1  # the number of a category's value that is not among its levels


@dataclass(frozen=True)
class TableFormat(InputFormat):
    """Rows with the columns of `schema`, as one number for each column.

    Attributes:
        schema: the columns as training saw them.
        task: the task that the model was adapted to, if the support set named it.
        new_levels: by column, the support set's values that are not among the column's levels.
        new_limits: the limits of the columns that the support set has widened.
    """

    name = "table"
    bounded: ClassVar[bool] = True  # whether values outside the columns' limits are refused
    refuses_new_levels: ClassVar[bool] = True  # that neither training nor the support set had

    schema: Schema
    task: str = ""
    new_levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    new_limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        limits = {name: (low, high) for name, (low, high) in record["new_limits"].items()}
        return cls(**{**record, "schema": Schema.from_record(record["schema"]), "new_limits": limits})

    @property
    def dtype(self) -> torch.dtype:
        return self.schema.dtype

    @property
    def shared_classes(self) -> Sequence[str]:
        return self.schema.classes

    def encoder(self) -> nn.Module:
        # A schema of version 1 clips at a column's own limits, which would undo the widening.
        return Encoder(replace(self.schema, version=2) if self.new_limits else self.schema)

    def validator(self) -> nn.Module:
        return _WithinLimits(self)

    def read_support(
        self, examples: Any, labels: Iterable[Any] | None = None, target: str = "", classify: bool | None = None
    ) -> Support:
        schema, table = self.schema, self.table(examples)
        formats = Formats(table, schema.spelling)
        labelled = labelled_rows(schema, formats, labels, target)
        rows, labels = [row for row, _ in labelled], [label for _, label in labelled]
        task, levels = named_task(schema, table, rows), new_levels(schema, formats, rows)
        if self.task and task and cells.name_key(task) != cells.name_key(self.task):
            raise FewstepError(
                f"{table.name} has the task {task!r}, and the model is for {self.task!r}. Give its rows."
            )
        levels = {
            name: sorted({*levels.get(name, ()), *self.new_levels.get(name, ())})
            for name in {**self.new_levels, **levels}
        }
        adapted = replace(self, task=self.task or task, new_levels=levels)
        unlimited = replace(adapted, new_limits=dict.fromkeys(schema.names, (-math.inf, math.inf)))
        as_written = np.array(list(map(unlimited.reader(formats), rows)))
        limits = widened_limits(schema, as_written)
        for name, old in self.new_limits.items():  # of a model that takes more rows
            limits[name] = min(both := (*old, *limits.get(name, ()))), max(both)
        adapted = replace(adapted, new_limits=limits)
        values, names = np.array(list(map(adapted.reader(formats), rows))), [table.where(row) for row in rows]
        centred = schema.target_scale is not None and bool(schema.task)  # as its tasks were in training
        support = Support(adapted, values, names, labels, schema.target_scale, centred)
        # Rows of whole numbers and categories can be equal by chance, and then their number is evidence.
        return support.without_copies() if (values % 1 > 0).any() else support

    def find_seen(self, support: Support, seen: Iterable[Seen]) -> NDArray[np.bool_]:
        identities = identify_rows(self.schema, support.values[support.indices], support.labels, [len(support)])
        found = np.zeros(len(support), bool)
        for part in seen:
            if part.kind == "row":
                found |= part.find(identities, [*self.schema.names, self.schema.target]) >= 0
        return found

    def example(self, count: int) -> Tensor:
        random = np.random.default_rng(0)
        columns = [
            random.integers(len(c.levels), size=count) if c.levels else c.mean + c.scale * random.random(count)
            for c in self.schema.columns
        ]
        return self.tensor(np.stack(columns, 1))

    def limits(self, column: Column) -> tuple[float, float]:
        """Return the least and the greatest number that may stand for one of the column's values."""
        if column.kind != "category":
            return self.new_limits.get(column.name, column.limits)
        return OTHER if column.others or column.name in self.new_levels else 0, len(column.levels) - 1

    def describe(self) -> dict[str, Any]:
        columns = [
            {"name": c.name, "kind": c.kind, "levels": c.levels, "unit": c.unit, "limits": self.limits(c)}
            for c in self.schema.columns
        ]
        return {
            "target": self.schema.target,
            "columns": columns,
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def table(self, given: Any) -> Table:
        """Open a path, a data frame, or one or more mappings from a column's name to a value."""
        if isinstance(given, str | os.PathLike):
            if (path := Path(given)).is_dir() or path.suffix.lower() in (*SUFFIXES, ".zip"):
                raise FewstepError(
                    f"{path} is not a table, and this model was trained on one. Give CSV, TSV or Parquet."
                )
            return open_table(path, self.schema.names)
        if hasattr(given, "iloc"):
            if given.ndim == 2:
                return from_frame(given)
            given = given.to_dict()
        records = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping) else [given]
        if not records or not all(isinstance(each, Mapping) for each in records):
            raise FewstepError("Give a table's path, a pandas data frame, or a dict from column to value for each row.")
        return from_records(records)

    def read(self, inputs: Any) -> Iterator[Item]:
        found = self.read_keeping(inputs, ())
        return ((name, each if isinstance(each, FewstepError) else each[0]) for name, each in found)

    def read_keeping(self, inputs: Any, keep: Sequence[str]) -> Iterator[tuple[str, Kept | FewstepError]]:
        return read_files(inputs, lambda given: self._rows(self.table(given), keep))

    def reader(self, formats: Formats) -> Callable[[Row], list[float]]:
        """Return a function from a row to its numbers, which refuses a value that the model knows nothing of."""
        table, places = formats.table, self.schema.places(formats.table)
        readers = [
            (self._level_reader if column.kind == "category" else self._number_reader)(column, formats, place)
            for column, place in zip(self.schema.columns, places, strict=True)
        ]

        def read(row: Row) -> list[float]:
            values = []
            for place, reader in zip(places, readers, strict=True):
                try:
                    values.append(reader(row.values[place]))
                except FewstepError as error:
                    raise FewstepError(f"{table.where(row, place)}: {error}.") from None
            return values

        return read

    def _number_reader(self, column: Column, formats: Formats, place: int) -> Callable[[Cell], float]:
        read, (low, high) = column.reader(formats, place), self.limits(column)
        known = "training and the support set" if column.name in self.new_limits else "training"

        def number(cell: Cell) -> float:
            value = read(cell)
            if self.bounded and (value < low or value > high):
                raise FewstepError(
                    f"{cells.text(cell)!r} is far outside what {known} had. The model takes {column.shown(low)} to "
                    f"{column.shown(high)}. Correct it, or adapt to a support set of mostly such rows"
                )
            return value

        return number

    def _level_reader(self, column: Column, formats: Formats, place: int) -> Callable[[Cell], float]:
        read, new, noticed = column.reader(formats, place), self.new_levels.get(column.name, ()), False

        def level(cell: Cell) -> float:
            nonlocal noticed
            if not math.isnan(found := read(cell)) or is_blank(cell):
                return found
            if any(cells.same_name(cell, name) for name in new):
                return OTHER
            if not column.others and self.refuses_new_levels:
                listed = ", ".join(map(repr, column.levels[:10])) + (", …" if column.levels[10:] else "")
                raise FewstepError(
                    f"{cells.text(cell)[:60]!r} was rare or absent in training, and is not in the support set. "
                    f"Write one of {listed}, leave the cell empty, or adapt to rows that have it"
                )
            if cells.is_missing(cell):
                return found
            if not noticed:
                text = "%s, column %r: %r was rare or absent in training. All such values count as one."
                log.warning(text, formats.table.name, column.name, cells.text(cell)[:60])
            noticed = True
            return OTHER

        return level

    def _rows(self, table: Table, keep: Sequence[str]) -> Iterator[tuple[str, Kept | FewstepError]]:
        read, kept = self._row_reader(table), [table.require(name, f"Check {option('keep')}.") for name in keep]
        for row in table.rows():
            try:
                table.check(row)
                if all(map(math.isnan, values := read(row))):
                    raise FewstepError(f"{table.where(row)} has no value to predict from. Fill it in, or remove it.")
                yield str(row.number), (np.array(values), [row.values[place] for place in kept])
            except FewstepError as error:
                yield str(row.number), error

    def _row_reader(self, table: Table) -> Callable[[Row], list[float]]:
        """Return `reader`'s function, which here also refuses the rows of other tasks."""
        read, task = self.reader(Formats(table, self.schema.spelling)), self._task_column(table)

        def read_row(row: Row) -> list[float]:
            if task is not None:
                self._check_task(table, row, task)
            return read(row)

        return read_row

    def _task_column(self, table: Table) -> int | None:
        """Find the column to check each row's task by. A model whose task has no name takes one task at a time."""
        place = table.find(self.schema.task) if self.schema.task else None
        if place is None or self.task:
            return place
        first = ""
        for name in filter(None, (cells.text(row.values[place]) for row in table.complete_rows())):
            if not cells.same_name(name, first := first or name):
                raise FewstepError(
                    f"{table.name}, column {self.schema.task!r}, has both {first!r} and {name!r}. The model was "
                    "adapted to one task, which its support set did not name. Give that task's rows alone, or adapt "
                    "again with this column."
                )
        return None

    def _check_task(self, table: Table, row: Row, place: int) -> None:
        cell = row.values[place]
        if (name := cells.text(cell)) in (self.task, ""):
            return
        if not cells.same_name(cell, self.task) or letter_case.cased_names((name, self.task)):
            raise FewstepError(
                f"{table.where(row)} has {self.schema.task} = {name[:60]!r}, but the model was adapted to "
                f"{self.task!r}. Adapt one model for each."
            )


SINUSOID_FORMAT = TableFormat(Schema((Column("x", "number"),), target="y", target_scale=1.0))


class _WithinLimits(nn.Module):
    """(rows, columns) → whether each row has a value, and none outside its column's limits."""

    low: Tensor
    high: Tensor

    def __init__(self, rows: TableFormat) -> None:
        super().__init__()
        limits = torch.tensor([rows.limits(column) for column in rows.schema.columns], dtype=rows.schema.dtype)
        self.register_buffer("low", limits[:, 0].clone(), persistent=False)
        self.register_buffer("high", limits[:, 1].clone(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return ~(((x < self.low) | (x > self.high)).any(1) | x.isnan().all(1))
