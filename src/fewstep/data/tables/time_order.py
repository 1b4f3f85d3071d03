"""The order in time of a task's rows."""

import logging

import numpy as np
from numpy.typing import NDArray

from fewstep.data.tables.schema import Schema
from fewstep.data.tables.table import Table
from fewstep.errors import FewstepError, option

log = logging.getLogger("fewstep")


def time_column(schema: Schema, table: Table, named: str, values: NDArray[np.float64], group: NDArray[np.int64]) -> str:
    """Return the column that the user has `named`, or else the date column that varies most within tasks, if any."""

    def changes(place: int) -> int:
        """How many times there are after each task's first."""
        known = ~np.isnan(values[:, place])
        return len(np.unique(np.column_stack([group, values[:, place]])[known], axis=0)) - len(np.unique(group[known]))

    if not named:
        dates = {column.name: changes(at) for at, column in enumerate(schema.columns) if column.kind == "date"}
        if not any(dates.values()):
            return ""
        name = max(dates, key=dates.__getitem__)
        log.info("The dates in %r order each task's rows. To use another column, give %s.", name, option("time"))
        return name
    name = table.columns[table.require(named, f"Check {option('time')}.")]
    if name not in schema.names or not changes(place := schema.names.index(name)):
        raise FewstepError(
            f"{name!r} cannot be {option('time')}. That must be a column to predict from, which changes within a task: "
            "not the target, the task, or one that is ignored or constant."
        )
    if schema.columns[place].kind == "category":
        raise FewstepError(
            f"{name!r} holds names, such as {schema.columns[place].levels[0]!r}, whose order in time is not known. "
            f"Write them as numbers or dates, or leave out {option('time')}."
        )
    return name


def in_time_order(times: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the indices that sort `times`, with NaN last. Ties are shuffled, always in the same way."""
    shuffled = np.random.default_rng(0).permutation(len(times))
    return shuffled[np.argsort(times[shuffled], kind="stable")]


def has_later_rows(times: NDArray[np.float64], known: int) -> bool:
    """Whether some row is strictly later than the first `known`."""
    return bool((times > np.sort(times)[known - 1]).any())
