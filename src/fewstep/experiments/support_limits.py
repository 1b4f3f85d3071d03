"""A new task may lie outside what training had, as a later year does. A slip in one of its cells may not."""

import datetime
import logging
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data.tables import dates
from fewstep.data.tables.schema import REACH, Column, Schema

log = logging.getLogger("fewstep")

_DEVIATIONS_PER_MEDIAN = 1.5  # of a normal distribution, per median absolute deviation


def widened_limits(schema: Schema, values: NDArray[Any]) -> dict[str, tuple[float, float]]:
    """The limits of each column that the support set widens. `values` are (rows, columns)."""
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
    """`values` are in order. Medians keep wild cells from vouching for each other."""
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
    """Which dates lie between training and today, and have another near them or no other at all."""
    close = np.diff(days) <= REACH * column.scale
    accompanied = np.append(close, len(days) == 1) | np.append(False, close)
    return accompanied & (column.mean < days) & (days <= (datetime.date.today() - dates.EPOCH.date()).days + 1)
