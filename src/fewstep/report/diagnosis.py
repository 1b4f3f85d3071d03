"""The sections that `diagnose` adds to a report."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fewstep.analysis.diagnosis import Diagnosis, run_names, side_by_side
from fewstep.analysis.preconditioning import Layer
from fewstep.report.page import Section
from fewstep.report.style import COLOURS, GREY, MARKERS, literal, metric_axis, panels

MAX_LAYERS = 4


def diagnosis_sections(diagnoses: Sequence[Diagnosis], cka: float | None, conditions: str) -> list[Section]:
    table = [["", *_names(diagnoses)]]
    for heading, rows in side_by_side(diagnoses, cka).items():
        table += [[heading], *([label, *cells] for label, cells in rows)]
    sections = [Section("Diagnosis", conditions, table=table)]
    if diagnoses[0].geometry is not None:
        caption = (
            "Linear discriminant analysis of a few held-out classes. The plane is fitted to half of their images, "
            "and the points are the other half."
        )
        sections.append(Section("The features in two dimensions", caption, _planes(diagnoses)))
    caption = "'own' adapts as the method does in training. The others fit a new head to its fixed features."
    sections.append(Section("Fine-tuners", caption, _fine_tuners(diagnoses)))
    if any(diagnosis.travel is not None for diagnosis in diagnoses):
        caption = "From the start to the adapted weights, with each filter's change divided by its norm."
        sections.append(Section("How far the weights travel", caption, _travel(diagnoses)))
    for diagnosis, name in zip(diagnoses, _names(diagnoses), strict=True):
        if diagnosis.preconditioning is not None and diagnosis.preconditioning.layers:
            caption = (
                "Left: Approximate GAP is near GAP if the gradient's rows are nearly orthogonal, as random rows are. "
                "Right: how far P moves within a task, and its distance from another task's, in norms of the identity."
            )
            sections.append(
                Section(f"The preconditioner of {name}", caption, _layers(diagnosis.preconditioning.layers))
            )
    return sections


def _names(diagnoses: Sequence[Diagnosis]) -> list[str]:
    return [f"{name} ({each.method})" for name, each in zip(run_names(diagnoses), diagnoses, strict=True)]


def _planes(diagnoses: Sequence[Diagnosis]) -> Figure:
    figure, all_axes = panels(len(diagnoses), height=4.6)
    names = []
    for axes, diagnosis, title in zip(all_axes, diagnoses, _names(diagnoses), strict=True):
        assert diagnosis.geometry is not None
        projection = diagnosis.geometry.projection
        names = diagnosis.geometry.classes[: int(projection.labels.max()) + 1]
        for label in range(len(names)):
            x, y = projection.points[projection.labels == label].T.numpy()
            axes.scatter(x, y, 18, COLOURS[label], marker=MARKERS[label], alpha=0.7, linewidths=0)
        axes.set(title=literal(title), xticks=[], yticks=[])
        axes.set(xlabel="first discriminant", ylabel="second discriminant")
    labels = [literal(name) for name in names]
    columns = 5 if max(map(len, labels)) < 12 else 1 + len(all_axes)
    figure.legend(all_axes[0].collections, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=8)
    return figure


def _fine_tuners(diagnoses: Sequence[Diagnosis]) -> Figure:
    figure, (axes,) = panels(1)
    names, (unit, label) = list(diagnoses[0].scores), metric_axis(diagnoses[0].scores["own"].metric)
    marks = []
    for index, diagnosis in enumerate(diagnoses):
        means, spreads = unit * np.array([(score.mean, score.ci95) for score in diagnosis.scores.values()]).T
        positions = np.arange(len(names)) + 0.16 * (index - (len(diagnoses) - 1) / 2)
        marks.append(axes.errorbar(positions, means, spreads, fmt=MARKERS[index], color=COLOURS[index], capsize=3)[0])
    axes.set_xticks(range(len(names)), names)
    axes.set(ylabel=label, xlim=(-0.5, len(names) - 0.5))
    figure.legend(marks, [literal(name) for name in _names(diagnoses)], loc="outside upper center", frameon=False)
    return figure


def _travel(diagnoses: Sequence[Diagnosis]) -> Figure:
    figure, (axes,) = panels(1)
    moved = {index: d.travel.filter_normalized.numpy() for index, d in enumerate(diagnoses) if d.travel is not None}
    moved = {index: distances[np.isfinite(distances)].astype(float) for index, distances in moved.items()}
    edges = np.histogram_bin_edges(np.concatenate(list(moved.values())), 30)
    bars = [
        axes.stairs(np.histogram(v, edges)[0], edges, fill=True, color=COLOURS[i], alpha=0.6) for i, v in moved.items()
    ]
    axes.set(xlabel="filter-normalised distance", ylabel="test tasks")
    names = _names(diagnoses)
    figure.legend(bars, [literal(names[index]) for index in moved], loc="outside upper center", frameon=False)
    return figure


def _layers(layers: Mapping[str, Layer]) -> Figure:
    figure, (cosines, moves) = panels(2, height=4.0)
    names = list(layers)
    names = [names[index] for index in np.unique(np.linspace(0, len(names) - 1, MAX_LAYERS).round().astype(int))]
    for name, colour, marker in zip(names, COLOURS, MARKERS, strict=False):
        layer = layers[name]
        columns, values = zip(*layer.row_cosine.items(), strict=True)
        cosines.plot(columns, values, label=literal(name), color=colour, marker=marker, ms=4)
        moves.plot(range(1, len(layer.across_steps) + 1), layer.across_steps, color=colour, marker=marker, ms=4)
        moves.axhline(layer.across_tasks, color=colour, linestyle=":")
    lengths = sorted({n for name in names for n in layers[name].row_cosine})
    random = [math.exp(math.lgamma(n / 2) - math.lgamma((n + 1) / 2)) / math.sqrt(math.pi) for n in lengths]
    cosines.plot(lengths, random, color=GREY, linestyle="--", label="random rows")
    cosines.set_xscale("log", base=2)
    cosines.xaxis.set_major_formatter("{x:g}")
    cosines.set(xlabel="columns n", ylabel="mean |cosine| between rows", ylim=(0, 1))
    moves.plot([], [], color=GREY, linestyle=":", label="another task")
    moves.set(xlabel="step", ylabel="distance from P at step 1")
    moves.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=8)
    return figure
