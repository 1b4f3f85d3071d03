"""The style of the figures. They avoid pyplot, so they need no screen and leave no global state."""

import math
import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fewstep.training.evaluation import metric_label

BLUE, ORANGE, GREY = "#1f6fb2", "#d9590b", "#80868c"
COLOURS = (BLUE, ORANGE, "#1a9169", "#a4479e", "#b8960c", "#4ab3d9", "#c7283c", "#6b4a2b", "#7fae2b", "#2c2f73", GREY)
MARKERS = "osD^vPX<>*h"
_DASHES = ("-", "--", ":", "-.")
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def panels(count: int, height: float = 3.1) -> tuple[Figure, list[Axes]]:
    columns = min(count, 4)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(6 if count == 1 else 10, height * rows), layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, all_axes


def line_style(index: int) -> dict[str, Any]:
    """Return the style of the line with this index. When the colours run out, they repeat with other dashes."""
    turn, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "marker": MARKERS[colour], "linestyle": _DASHES[turn % len(_DASHES)], "ms": 4}


def log_scale(axes: Axes) -> None:
    """Switch to a logarithmic y axis with plain tick labels, if the values span a wide range."""
    low, high = axes.dataLim.intervaly
    if 0 < 5 * low < high < np.inf:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def metric_axis(metric: str) -> tuple[int, str]:
    """Return the factor by which to show a metric's scores, and the axis label."""
    return 100 if metric == "accuracy" else 1, metric_label(metric)


def literal(text: str, longest: int = 40) -> str:
    """Shorten and escape a user's name for something, so that matplotlib does not read it as mathematics."""
    text = _NOT_IN_XML.sub("?", text)
    return (text if len(text) <= longest else f"…{text[1 - longest :]}").replace("$", r"\$")
