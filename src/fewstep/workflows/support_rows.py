"""Reading the labelled rows that a model is adapted to."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fewstep.adapted.rows import Rows
from fewstep.data import targets
from fewstep.data.examples import pairs
from fewstep.data.tables import from_records
from fewstep.errors import FewstepError
from fewstep.workflows.support import Support, without_copies


def read_rows(inputs: Rows, examples: Any, labels: Iterable[Any] | None, target: str) -> Support:
    rows = _rows(inputs, examples, labels, target)
    # Rows of whole numbers and categories can be equal by chance, and then their number is evidence.
    return without_copies(rows) if (rows.values % 1 > 0).any() else rows


def _rows(inputs: Rows, examples: Any, labels: Iterable[Any] | None, target: str) -> Support:
    schema, table = inputs.schema, inputs.table(examples)
    rows, numeric = table.whole(), schema.target_scale is not None
    answered: Sequence[tuple[Any, Any]]
    if labels is None:
        column = table.require(target or schema.target, "Adapting needs the answers: add it, or name it with --target.")
        answered = (targets.measured if numeric else targets.labelled)(table, rows, column)
    elif numeric:
        given = from_records({schema.target: value} for value in pairs(rows, labels)[1])
        answered = [(rows[row.number - 1], value) for row, value in targets.measured(given, given.whole(), 0)]
    else:
        answered = list(zip(*pairs(rows, labels), strict=True))
    if schema.task and (place := table.find(schema.task)) is not None:
        tasks = sorted({row.cells[place] for row, _ in answered} - {""})
        if tasks[1:]:
            raise FewstepError(
                f"{table.name}, column {schema.task!r}, has {len(tasks)} tasks, such as {tasks[0]!r} and {tasks[1]!r}. "
                "A model is adapted to one: give its rows alone."
            )
        inputs = replace(inputs, task="".join(tasks))
    read = schema.reader(table)
    values = np.array([read(row) for row, _ in answered])
    names = [table.where(row) for row, _ in answered]
    return Support(inputs, values, list(range(len(names))), names, [answer for _, answer in answered], numeric)
