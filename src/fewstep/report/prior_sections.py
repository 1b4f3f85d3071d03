"""The parts of a report that show a table's Gaussian process."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fewstep.analysis.group_errors import COVERAGE, use_of
from fewstep.data.tables import dates
from fewstep.data.tables.schema import Column
from fewstep.report.page import Section
from fewstep.report.style import BLUE, ORANGE, line_style, literal, panels

Floats = NDArray[np.float64]


class DrawnGroup(NamedTuple):
    """One test group's rows, each with its place along the horizontal axis."""

    name: str
    along: Floats
    true: Floats
    known: NDArray[np.bool_]
    low: Floats
    predicted: Floats
    high: Floats


def groups_section(target: str, along: Column | None, groups: Sequence[DrawnGroup]) -> Section:
    """Without a column to draw `along`, the rows are put in the order of their predictions."""
    figure, all_axes = panels(len(groups))
    for axes, group in zip(all_axes, groups, strict=True):
        x: Any = group.along if along else 1 + group.predicted.argsort().argsort()
        if along and along.kind == "date":
            x = np.datetime64(dates.EPOCH.replace(tzinfo=None)) + (86_400 * x).astype("timedelta64[s]")
            axes.tick_params("x", labelrotation=30)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=bool((x % 1 == 0).all())))
        order = np.lexsort([group.predicted, x])
        band = group.low[order], group.high[order]
        axes.fill_between(x[order], *band, color=BLUE, alpha=0.18, linewidth=0, label=f"{COVERAGE:.0%} interval")
        axes.plot(x[order], group.predicted[order], color=BLUE, label="prediction")
        axes.scatter(x[~group.known], group.true[~group.known], 10, "black", linewidths=0, zorder=3, label="other rows")
        axes.scatter(x[group.known], group.true[group.known], 26, ORANGE, linewidths=0, zorder=4, label="known rows")
        label = literal(along.name) if along else "rows, by prediction"
        axes.set(title=literal(group.name), xlabel=label, ylabel=literal(target, 30))
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return Section("Example tasks", "The first test groups. The model has seen only the orange rows of each.", figure)


def error_by_rows_section(target: str, held_out: Sequence[Mapping[str, Any]]) -> Section:
    figure, (axes,) = panels(1)
    numeric, counts = "mse" in held_out[0], sorted({row["rows"] for row in held_out})
    for index, in_order in enumerate(dict.fromkeys(row["in_order"] for row in held_out)):
        rows = [row for row in held_out if row["in_order"] == in_order]
        errors = [row["mse"] ** 0.5 if numeric else row["log_loss"] for row in rows]
        axes.plot([counts.index(row["rows"]) for row in rows], errors, label=use_of(in_order), **line_style(index))
    axes.set_xticks(range(len(counts)), map(str, counts))
    axes.set(xlabel="known rows of the group", ylabel=f"RMSE of {literal(target, 20)}" if numeric else "log loss")
    axes.set_ylim(bottom=0, top=1.08 * axes.get_ylim()[1])
    axes.legend()
    caption = (
        "From the final model's cross-validation over all groups, which also gives the estimate that adapting prints. "
        "A point leaves out the groups that have too few rows for it."
    )
    return Section("Error against the number of rows", caption, figure)
