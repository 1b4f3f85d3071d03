"""How a model of many groups reads rows: their columns, and then the index of their group."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fewstep.data.tables import cells, letter_case, targets
from fewstep.data.tables.cells import Cell
from fewstep.data.tables.linear_encoder import LinearEncoder
from fewstep.data.tables.schema import Column
from fewstep.data.tables.table import Row, Table
from fewstep.data.tables.table_formats import Formats
from fewstep.errors import FewstepError
from fewstep.inputs.support import Support
from fewstep.inputs.tables.format import OTHER, TableFormat
from fewstep.inputs.tables.support import labelled_rows, widened_limits

log = logging.getLogger("fewstep")

_FURTHER = 4.5  # on each side of a column's usual limits, in their width: about 100 standard deviations in all


@dataclass(frozen=True)
class GroupedFormat(TableFormat):
    """Rows of any number of groups. A row whose group is not among `groups` gets the index `OTHER`.

    The model follows trends, so the time column has no limits, and other columns refuse only what is likely a slip.
    If there are fewer than two groups, a tensor may leave out the index.

    Attributes:
        groups: the names of the groups that the model has rows of. A single group may have an empty name.
    """

    name = "grouped-table"
    refuses_new_levels = False

    groups: tuple[str, ...] = ()

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return super().from_record({**record, "groups": tuple(record["groups"])})

    @property
    def batch_size(self) -> int:
        return 65_536  # a batch conditions each of its groups once

    def encoder(self) -> nn.Module:
        return _WithGroup(LinearEncoder(self.schema), len(self.schema.columns), len(self.groups))

    def limits(self, column: Column) -> tuple[float, float]:
        if column.kind == "category":
            return OTHER, len(column.levels) - 1
        if column.name == self.schema.time:
            return -cells.LARGEST, cells.LARGEST
        low, high = super().limits(column)
        return low - _FURTHER * (high - low), high + _FURTHER * (high - low)

    def example(self, count: int) -> Tensor:
        columns = super().example(count)
        if len(self.groups) < 2:
            return columns
        return torch.cat([columns, torch.arange(count).clamp(max=len(self.groups))[:, None] - 1], 1)

    def describe(self) -> dict[str, Any]:
        about = super().describe()
        if self.groups[1:]:
            levels, limits = [cells.key(name) for name in self.groups], (OTHER, len(self.groups) - 1)
            about["columns"].append(
                {"name": self.schema.task, "kind": "category", "levels": levels, "unit": "", "limits": limits}
            )
        return about

    def read_support(
        self, examples: Any, labels: Iterable[Any] | None = None, target: str = "", classify: bool | None = None
    ) -> Support:
        """Read labelled rows. The result's format has this one's groups, and then the new ones."""
        schema, table = self.schema, self.table(examples)
        formats, empty = Formats(table, schema.spelling), next(table.rows(), None) is None
        schema.places(table)
        labelled = [] if empty else labelled_rows(schema, formats, labels, target)
        rows, labels = [row for row, _ in labelled], [label for _, label in labelled]
        adapted, shape = replace(self, groups=self._with_new_groups(table, rows)), (len(rows), len(schema.columns))
        unlimited = replace(adapted, new_limits=dict.fromkeys(schema.names, (-cells.LARGEST, cells.LARGEST)))
        values = np.array(list(map(unlimited.reader(formats), rows))).reshape(shape)
        limits = dict(self.new_limits)
        for name, (low, high) in widened_limits(schema, values).items():
            limits[name] = min(low, limits.get(name, (low, high))[0]), max(high, limits.get(name, (low, high))[1])
        adapted = replace(adapted, new_limits=limits)
        low, high = np.array([adapted.limits(column) for column in schema.columns]).T
        for place in np.flatnonzero(((values < low) | (values > high)).any(1)):
            adapted.reader(formats)(rows[place])  # raises, and names the cell
        indices = list(map(adapted.group_reader(table), rows))
        names = [table.where(row) for row in rows]
        return Support(adapted, np.column_stack([values, indices]), names, labels, schema.target_scale)

    def _with_new_groups(self, table: Table, rows: Sequence[Row]) -> tuple[str, ...]:
        place = table.find(self.schema.task)
        written = [] if place is None else [row.values[place] for row in rows if cells.text(row.values[place])]
        if not written:
            return self.groups or ("",) * bool(rows)
        if self.groups == ("",):
            raise FewstepError(
                f"The model's rows name no {self.schema.task!r}, so it is not known whether these are of the same one. "
                "Leave out that column, or adapt the run again to rows that all have it."
            )
        find, where = self._finder(), f"{table.name}, column {self.schema.task!r}"
        new = [cells.text(cell) for cell in written if find(cell) == OTHER]
        return *self.groups, *sorted(set(targets.usual_spellings(new, where, images=False).values()))

    def _finder(self) -> Callable[[Cell], int]:
        """Return a function from a cell to the index of the group that it names."""
        by_key = {cells.name_key(name): at for at, name in enumerate(self.groups)}
        by_number = {float(name): at for at, name in enumerate(self.groups) if cells.is_plain(name)}
        known: dict[Cell, int] = {}

        def find(cell: Cell) -> int:
            if cell not in known:
                found = by_key.get(cells.name_key(name := cells.text(cell)), OTHER)
                if found == OTHER and isinstance(cell, int | float):  # a data frame has turned 07 into 7
                    found = by_number.get(cell, OTHER)
                    found = found if found != OTHER and cells.same_name(cell, self.groups[found]) else OTHER
                if found != OTHER and (cased := letter_case.cased_names((name, self.groups[found]))):
                    raise letter_case.unclear(
                        f"With the model's rows, {self.schema.task!r}", next(iter(cased.values()))
                    )
                known[cell] = found
            return known[cell]

        return find

    def group_reader(self, table: Table) -> Callable[[Row], int]:
        """Return a function from a row to the index of its group."""
        task, find = self.schema.task, self._finder()
        if self.groups[1:]:
            place: int | None = table.require(task, f"The model has {len(self.groups):,} groups, and it chooses one.")
        else:
            place = self._task_column(table) if self.groups == ("",) else table.find(task)

        def group(row: Row) -> int:
            if place is not None and cells.text(row.values[place]):
                return find(row.values[place])
            if self.groups[1:]:
                raise FewstepError(f"{table.where(row, place)} is empty. Name its group, even a new one.")
            return len(self.groups) - 1

        return group

    def _row_reader(self, table: Table) -> Callable[[Row], list[float]]:
        read, group = self.reader(Formats(table, self.schema.spelling)), self.group_reader(table)
        place, unknown = table.find(self.schema.task), set[str]()
        usual = [super(GroupedFormat, self).limits(column) for column in self.schema.columns]
        watched = {at for at, column in enumerate(self.schema.columns) if column.kind != "category"}

        def read_row(row: Row) -> list[float]:
            if all(map(math.isnan, values := read(row))):
                return values
            for at in [at for at in watched if values[at] < usual[at][0] or values[at] > usual[at][1]]:
                watched.remove(at)
                text = "%s: %r is far outside what training had. Predictions there follow the trend, and are uncertain."
                log.warning(text, table.where(row), self.schema.columns[at].name)
            if (index := group(row)) == OTHER:
                _note_unknown(self.schema.task, "" if place is None else cells.text(row.values[place]), unknown)
            return [*values, index]

        return read_row


def _note_unknown(task: str, name: str, noted: set[str], most: int = 10) -> None:
    if name in noted or len(noted) > most:
        return
    noted.add(name)
    if len(noted) > most:
        log.warning("The same holds for further values of %r.", task)
    else:
        text = "The model has no rows of %s, so it gives the population's prediction, with its wider interval."
        log.warning(text, f"{task} {name[:60]!r}" if name else "this group")


class _WithGroup(nn.Module):
    """Encodes the columns, and passes on the group as a last feature. A group with no rows is numbered last."""

    def __init__(self, encoder: LinearEncoder, columns: int, groups: int) -> None:
        super().__init__()
        self.columns, self._count, self._groups = encoder, columns, groups

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] == self._count and self._groups < 2:
            group = torch.zeros_like(x[:, :1])
        elif x.shape[1] == self._count + 1:
            group = x[:, -1:]
            group = torch.where((group >= 0) & (group < self._groups), group, self._groups)
        else:
            raise FewstepError(f"A row has {x.shape[1]} numbers. `describe()` lists the columns that the model takes.")
        return torch.cat([self.columns(x), group.double()], 1)
