"""The learning curves of docs/papers.md, which paper_tables.py has drawn."""

from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from paper_records import PLAN, TITLES, records, seeds_of

from fewstep.report.style import line_style, log_scale, panels


def draw_curves(axes: Axes, experiment: str, what: str, label: str, unit: float = 1) -> None:
    """Each run's median over the seeds that did not diverge."""
    for index, run in enumerate(PLAN[experiment]["runs"]):
        if curves := [record["curve"] for record in seeds_of(experiment, run) if not record["diverged"]]:
            values = np.median(np.array([curve[what] for curve in curves], float), 0)
            axes.plot(np.array(curves[0]["iteration"]) / 1000, unit * values, label=TITLES[run], **line_style(index))
    axes.set(xlabel="thousands of iterations", ylabel=label)


def gap_picture() -> Figure:
    figure, (validation, loss, diagonal) = panels(3)
    draw_curves(validation, "gap", "validation", "validation accuracy, %", 100)
    draw_curves(loss, "gap", "loss", "training loss")
    for block, values in enumerate(seeds_of("gap", "gap")[0]["measures"]["M"].values(), 1):
        diagonal.plot(range(1, len(values) + 1), values, label=f"block {block}", color=mpl.cm.viridis(block / 4.5))
    diagonal.set(xlabel="singular value, from the largest", ylabel="GAP's learned factor M")
    validation.legend(frameon=False)
    diagonal.legend(frameon=False, loc="center")
    return figure


def sinusoid_picture() -> Figure:
    titles = {"sinusoid-5-clipped": "5 shots, clipped", "sinusoid-10": "10 shots", "sinusoid-20": "20 shots"}
    figure, all_axes = panels(len(titles), height=3.6)
    for axes, (experiment, title) in zip(all_axes, titles.items(), strict=True):
        draw_curves(axes, experiment, "validation", "validation MSE")
        axes.set_title(title)
        for line in axes.lines:  # a run that blows up would flatten the others
            line.set_ydata(np.minimum(line.get_ydata(), 10))
        axes.relim()
        log_scale(axes)
        axes.set_ylim(top=2)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def omniglot_picture() -> Figure:
    figure, all_axes = panels(2, height=3.8)
    titles = {"omniglot": "Width 64, 256,000 tasks", "variants": "Width 32, 12,800 tasks"}
    for axes, (experiment, title) in zip(all_axes, titles.items(), strict=True):
        draw_curves(axes, experiment, "validation", "validation accuracy, %", 100)
        axes.set_title(title)
    all_axes[0].legend(frameon=False)
    figure.legend(*all_axes[1].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def clustering_picture() -> Figure:
    """Over time, since an iteration of meta-learning has more images."""
    figure, (axes,) = panels(1)
    for index, ((run, _), record) in enumerate(records("clustering").items()):
        minutes, accuracy = np.array(record["curve"]["cpu_seconds"]) / 60, 100 * np.array(record["curve"]["validation"])
        axes.plot(minutes, accuracy, label=TITLES[run], **line_style(index))
    axes.set(xlabel="CPU minutes", ylabel="validation accuracy, %")
    axes.legend(frameon=False)
    return figure


def reptile_picture() -> Figure:
    figure, (validation, loss) = panels(2)
    draw_curves(validation, "reptile", "validation", "validation accuracy, %", 100)
    draw_curves(loss, "reptile", "loss", "training loss")
    validation.legend(frameon=False)
    return figure


PICTURES = {
    "gap": gap_picture,
    "omniglot": omniglot_picture,
    "sinusoid": sinusoid_picture,
    "clustering": clustering_picture,
    "reptile": reptile_picture,
}


def draw(name: str, file: Path) -> None:
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fewstep"}):
        PICTURES[name]().savefig(file, metadata={"Date": None, "Creator": None})
