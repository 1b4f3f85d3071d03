"""The parts of a report that are particular to a table."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fewstep.analysis.baselines import Baseline
from fewstep.analysis.group_errors import Errors, errors_table
from fewstep.analysis.uncertainty import Estimate
from fewstep.data.tables.cells import CLOCK
from fewstep.data.tables.schema import Schema
from fewstep.report.page import Section
from fewstep.report.style import BLUE, GREY, ORANGE, literal, metric_axis, panels
from fewstep.training.evaluation import Score

Fitted = tuple[str, Tensor, Tensor]  # a task's name, and the true and the predicted values of its queries

_UNITS = {"": "", "%": "", CLOCK: " hours"}


def baselines_table(score: Score, baselines: Sequence[Baseline]) -> list[list[str]]:
    accuracy, (unit, label) = score.metric == "accuracy", metric_axis(score.metric)
    form = ".1f" if accuracy else ".3g"

    def text(value: Score | Estimate) -> str:
        return f"{unit * value.mean:{form}} ± {unit * value.ci95:{form}}"

    def ratio(gain: Estimate) -> str:
        middle, low, high = (
            f"{float(f'{value:.3g}'):g}" for value in np.exp(gain.mean + gain.ci95 * np.array([0, -1, 1]))
        )
        return f"{middle} ({low} to {high})"

    return [
        ["", label, "this run's gain" if accuracy else "times this run's", "this run wins", ""],
        ["this run", text(score), "", "", ""],
        *(
            [b.name, text(b.score), (text if accuracy else ratio)(b.gain), f"{b.wins} of {b.tasks}", b.verdict]
            for b in baselines
        ),
    ]


def errors_section(errors: Sequence[Errors], shots: int) -> Section:
    caption = "On the test groups, each of which counts equally. The first line is the test of the headline."
    return Section("Errors", caption, table=errors_table(errors, shots))


def baselines_section(score: Score, baselines: Sequence[Baseline], tasks: int | None) -> Section:
    unit, label = metric_axis(score.metric)
    figure, (axes,) = panels(1, height=1 + 0.4 * (1 + len(baselines)))
    names, means = ["this run", *(b.name for b in baselines)], [score.mean, *(b.score.mean for b in baselines)]
    bars = axes.barh(names, [unit * mean for mean in means], color=[BLUE, *[GREY] * len(baselines)], height=0.6)
    axes.bar_label(bars, fmt="%.3g", padding=3)
    axes.set(xlabel=f"test {label}; {'higher' if score.metric == 'accuracy' else 'lower'} is better")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    over = "episodes" if tasks in (None, 1) else f"the {tasks} held-out tasks"
    gain = "A gain is the mean difference" if score.metric == "accuracy" else "A ratio is the geometric mean"
    tuned = ", with each ridge penalty chosen on validation tasks" if len(baselines) > 1 else ""
    caption = f"The same test episodes{tuned}. {gain} over {over}, and intervals are 95%."
    return Section("Against simple baselines", caption, figure, baselines_table(score, baselines))


def fitted_section(target: str, fitted: Sequence[Fitted]) -> Section:
    figure, all_axes = panels(len(fitted))
    for axes, (name, true, predicted) in zip(all_axes, fitted, strict=True):
        axes.axline((true[0].item(),) * 2, slope=1, color=ORANGE, linewidth=1)
        axes.scatter(true.numpy(), predicted.numpy(), 14, BLUE, alpha=0.7, linewidths=0)
        axes.set(title=literal(name), xlabel=f"true {literal(target, 30)}", ylabel="predicted")
    return Section("Example tasks", "Queries of the first test episodes. Exact predictions lie on the line.", figure)


def columns_section(schema: Schema) -> Section:
    rows = [["column", "read as", "in training"]]
    for column in schema.columns:
        if column.levels:
            seen = f"{len(column.levels)} values"
        else:
            unit = " days" if column.kind == "date" else _UNITS.get(column.unit, f" {column.unit}")
            seen = f"mean {column.shown(column.mean)}, deviation {column.scale:.4g}{unit}"
        rows.append([column.name, column.kind, f"{seen}, with gaps" if column.gaps else seen])
    return Section("Columns", "What the model predicts from.", table=rows)
