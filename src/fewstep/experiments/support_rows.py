"""Reading the labelled rows that a model is adapted to."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fewstep.data.examples import pairs
from fewstep.data.tables import cells, targets
from fewstep.data.tables.schema import Schema
from fewstep.data.tables.table import Row, Table, from_records
from fewstep.data.tables.table_formats import Formats
from fewstep.deploy.rows import Rows, is_blank
from fewstep.errors import FewstepError, option
from fewstep.experiments.support import Support, without_copies
from fewstep.experiments.support_limits import widened_limits

log = logging.getLogger("fewstep")


def read_rows(inputs: Rows, examples: Any, labels: Iterable[Any] | None, target: str) -> Support:
    rows = _rows(inputs, examples, labels, target)
    # Rows of whole numbers and categories can be equal by chance, and then their number is evidence.
    return without_copies(rows) if (rows.values % 1 > 0).any() else rows


def _rows(inputs: Rows, examples: Any, labels: Iterable[Any] | None, target: str) -> Support:
    schema, table = inputs.schema, inputs.table(examples)
    formats, numeric = Formats(table, schema.spelling), schema.target_scale is not None
    answered = _answered(schema, formats, labels, target)
    rows = [row for row, _ in answered]
    inputs = replace(inputs, task=_task(schema, table, rows), new_levels=_new_levels(schema, formats, rows))
    if inputs.bounded:
        unlimited = replace(inputs, new_limits=dict.fromkeys(schema.names, (-math.inf, math.inf)))
        as_written = np.array(list(map(unlimited.reader(formats), rows)))
        inputs = replace(inputs, new_limits=widened_limits(schema, as_written))
    values = np.array(list(map(inputs.reader(formats), rows)))
    names = [table.where(row) for row in rows]
    return Support(inputs, values, list(range(len(names))), names, [answer for _, answer in answered], numeric)


def _answered(schema: Schema, formats: Formats, labels: Iterable[Any] | None, target: str) -> Sequence[tuple[Row, Any]]:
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


def _task(schema: Schema, table: Table, rows: Sequence[Row]) -> str:
    """The one task that the rows name, if they do."""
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


def _new_levels(schema: Schema, formats: Formats, rows: Sequence[Row]) -> dict[str, list[str]]:
    """The values of categories that are not among their levels, such as a new task's own town."""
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
