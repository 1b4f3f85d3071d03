"""What a table's support set adds to a run's schema: its labels, its task, new levels and wider limits."""

import datetime
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data.examples import pairs
from fewstep.data.tables import cells, dates, targets
from fewstep.data.tables.cells import Cell
from fewstep.data.tables.schema import REACH, Column, Schema
from fewstep.data.tables.table import Row, Table, from_records
from fewstep.data.tables.table_formats import Formats
from fewstep.errors import FewstepError, option

log = logging.getLogger("fewstep")

_DEVIATIONS_PER_MEDIAN = 1.5  # of a normal distribution, per median absolute deviation


def labelled_rows(
    schema: Schema, formats: Formats, labels: Iterable[Any] | None, target: str
) -> Sequence[tuple[Row, Any]]:
    """Pair the rows with `labels`, or with their target column. Rows with a blank target are left out."""
    table, numeric = formats.table, schema.target_scale is not None
    rows = table.whole()
    if labels is None:
        column = _target_column(schema, table, target)
        if numeric:
            return _measured(formats, rows, column, schema)
        labelled = targets.labelled(table, rows, column, images=False, known=schema.classes)
        return [(row, _class(schema, label, table.where(row, column))) for row, label in labelled]
    if not numeric:
        return list(zip(*pairs(rows, labels), strict=True))
    given = from_records({schema.target: value} for value in pairs(rows, labels)[1])
    measured = _measured(Formats(given, schema.spelling), given.whole(), 0, schema)
    return [(rows[row.number - 1], value) for row, value in measured]


def _class(schema: Schema, label: str, where: str) -> str:
    try:
        return schema.shared_class(label) or label
    except FewstepError as error:
        raise FewstepError(f"{where}: {error}.") from None


def _target_column(schema: Schema, table: Table, target: str) -> int:
    remedy = f"Adapting needs the answers: add it, or name it with {option('target')}."
    column = table.require(target or schema.target, remedy)
    if column in schema.places(table) or (schema.task and column == table.find(schema.task)):
        role = "a column that it predicts from" if column in schema.places(table) else "its column of tasks"
        raise FewstepError(
            f"The run predicts {schema.target!r}, and {target!r} is {role}. Give {option('target')} the column that "
            f"holds {schema.target!r} under another name, or train a run to predict {target!r}."
        )
    return column


def _measured(formats: Formats, rows: Sequence[Row], column: int, schema: Schema) -> list[tuple[Row, float]]:
    values = []
    for row in rows:
        try:
            values.append((row, formats.number(row.values[column], column, schema.target_unit, schema.target_range)))
        except FewstepError as error:
            raise FewstepError(f"{formats.table.where(row, column)}: {error}.") from None
    if blank := [row for row, value in values if math.isnan(value)]:
        targets.note_blanks(formats.table, column, blank[0], len(blank), len(rows))
    return [(row, value) for row, value in values if not math.isnan(value)]


def named_task(schema: Schema, table: Table, rows: Sequence[Row]) -> str:
    """Return the one task that the rows name, or an empty text if they name none."""
    if not schema.task or (place := table.find(schema.task)) is None:
        return ""
    names = filter(None, (cells.text(row.values[place]) for row in rows))
    where = f"{table.name}, column {schema.task!r}"
    tasks = sorted(set(targets.usual_spellings(names, where, images=False).values()))
    if tasks[1:]:
        raise FewstepError(
            f"{where}, has {len(tasks)} tasks, such as {tasks[0]!r} and {tasks[1]!r}. A model is adapted to one: give "
            "its rows alone."
        )
    return "".join(tasks)


def new_levels(schema: Schema, formats: Formats, rows: Sequence[Row]) -> dict[str, list[str]]:
    """Find the values of categories that are not among their levels, such as a new task's own town."""
    found = {}
    for column, place in zip(schema.columns, schema.places(formats.table), strict=True):
        if column.kind == "category":
            read, distinct = column.reader(formats, place), {row.values[place] for row in rows}
            new = {cells.key(cells.text(cell)) for cell in distinct if math.isnan(read(cell)) and not is_blank(cell)}
            if new:
                found[column.name] = sorted(new)
                text = "%s, column %r: %r was rare or absent in training. All such values count as one."
                log.warning(text, formats.table.name, column.name, min(new)[:60])
    return found


def is_blank(cell: Cell) -> bool:
    """Whether a category's cell that is none of its levels is missing. R writes NA for that."""
    return cells.is_absent(cell) or cells.text(cell).upper() == "NA"


def widened_limits(schema: Schema, values: NDArray[Any]) -> dict[str, tuple[float, float]]:
    """Find the new limits of the columns that the support set widens. `values` are (rows, columns).

    A new task may lie outside what training had, as a later year does. One mistyped cell widens nothing.
    """
    found = {}
    for column, own in zip(schema.columns, values.T, strict=True):
        present = np.sort(own[~np.isnan(own)])
        if column.kind != "category" and len(present) and (limits := _widened(column, present)) != column.limits:
            found[column.name] = limits
            outside = (present < column.limits[0]) | (present > column.limits[1])
            if outside.any() and limits[0] <= present[0] and present[-1] <= limits[1]:
                text = "The support set's %r is far from what training had, so the model takes %s to %s."
                log.warning(text, column.name, *map(column.shown, limits))
    return found


def _widened(column: Column, values: NDArray[Any]) -> tuple[float, float]:
    """Widen a column's limits to the bulk of the sorted `values`. Medians keep outliers from defining that bulk."""
    middle = min(values[(len(values) - 1) // 2], values[len(values) // 2], key=lambda each: abs(each - column.mean))
    distances = np.abs(values - middle)
    scale = max(column.scale, _DEVIATIONS_PER_MEDIAN * np.sort(distances)[(len(values) - 1) // 2])
    together = distances <= REACH * scale
    together &= together.sum() > 1
    if column.kind == "date":
        together |= _later_visits(column, values)
    kept, (low, high) = values[together], column.limits
    usual = column.low is None or column.high is None or column.low <= middle <= column.high
    if not len(kept) or (usual and low <= kept[0] and kept[-1] <= high):
        return low, high
    own = replace(column, mean=np.clip(middle, kept[0], kept[-1]), scale=scale, low=kept[0], high=kept[-1]).limits
    return min(low, float(own[0])), max(high, float(own[1]))


def _later_visits(column: Column, days: NDArray[Any]) -> NDArray[np.bool_]:
    """Say which dates lie between training and today, and have another near them or no other at all."""
    close = np.diff(days) <= REACH * column.scale
    accompanied = np.append(close, len(days) == 1) | np.append(False, close)
    return accompanied & (column.mean < days) & (days <= (datetime.date.today() - dates.EPOCH.date()).days + 1)
