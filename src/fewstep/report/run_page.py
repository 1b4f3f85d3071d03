"""The report of one run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from fewstep.analysis.comparison import duration
from fewstep.analysis.sources import BySource
from fewstep.data.episode import Episode
from fewstep.learners.base import Learner
from fewstep.learners.maml import MAML
from fewstep.learners.stepping import SteppingLearner
from fewstep.report.page import Section, render
from fewstep.report.style import BLUE, GREY, ORANGE, log_scale, panels
from fewstep.rules.gap import GAP
from fewstep.rules.unfolded import UnfoldedPreconditioner
from fewstep.training.evaluation import Score

MAX_CLASSES, MAX_SHOTS, MAX_QUERIES = 10, 5, 5  # in the picture of an episode


def run_page(
    *,
    title: str,
    score: Score,
    result: Mapping[str, Any],
    shape: str,
    settings: Mapping[str, Any],
    history: Sequence[Mapping[str, Any]],
    by_steps: Mapping[int, Score],
    learner: Learner,
    interval_over: int | None,
    first: Sequence[Section],
    more: Sequence[Section],
) -> str:
    """Render the page. `by_steps` holds test scores, and `interval_over` counts the tasks if episodes share them."""
    steps = result["steps"]
    sections = list(first)
    if history:
        caption = (
            "Each training point is the mean since the previous one. Validation uses the same held-out tasks each "
            "time. Bars are 95% intervals over tasks."
        )
        curves = _plot_learning_curves(history, result["metric"], result["iteration"])
        sections.append(Section("Learning curves", caption, curves))
    sections += [*_steps_section(learner, by_steps), *preconditioner_section(learner), *more]
    adapting = "a head fitted to each task" if steps is None else f"{steps} adaptation steps"
    tasks = (
        f"{interval_over} held-out tasks in {score.episodes} episodes"
        if interval_over
        else f"{score.episodes} held-out tasks"
    )
    summary = (
        f"{shape}, {adapting}, {score.normalization} normalization. The mean and 95% interval "
        f"over {tasks}, for the checkpoint of iteration {result['iteration']:,}."
    )
    summary += training_time(history, result["engine"])
    if "caveat" in result:
        summary += f" {result['caveat']}"
    return render(title, f"Test {score}".replace("mse", "MSE"), summary, sections, settings)


def training_time(history: Sequence[Mapping[str, Any]], engine: str | None) -> str:
    if not history:
        return ""
    last = history[-1]
    return f" The run made {last['iteration']:,} iterations in {duration(last['seconds'])} on the {engine} engine."


def _steps_section(learner: Learner, by_steps: Mapping[int, Score]) -> list[Section]:
    if not isinstance(learner, SteppingLearner):
        return []
    caption = f"The best checkpoint on the first {by_steps[0].episodes} test tasks. Step 0 is before it has adapted."
    return [Section("Error against adaptation steps", caption, _plot_adaptation(by_steps, learner.steps))]


def preconditioner_section(learner: Learner) -> list[Section]:
    preconditioner = learner.preconditioner if isinstance(learner, MAML) else None
    if not isinstance(preconditioner, UnfoldedPreconditioner) or not (diagonals := preconditioner.diagonals()):
        return []
    if isinstance(preconditioner, GAP):
        index = "singular value, largest first"
        caption = "M scales each singular value of a layer's gradient. Those past the gradient's rank have no effect."
    else:
        index, caption = "row", "M scales each row of a layer's unfolded gradient."
    caption += " It starts at 1, the dashed line, where the step is MAML's."
    return [Section("The learned M", caption, _plot_diagonals(diagonals, index))]


def sources_section(sources: BySource) -> Section:
    caption = (
        "A seen source supplied training classes, and is tested on its other classes. An unseen one supplied none. "
        "Each source counts equally in a mean."
    )
    return Section("Accuracy by source", caption, table=sources.table())


def example_sections(learner: Learner, examples: Sequence[Episode], steps: int | None) -> list[Section]:
    """Draw tasks whose examples are points of a curve, or images. Others have no picture."""
    if examples[0].support_y.is_floating_point():
        caption = f"The first {len(examples)} test tasks. The model sees only the dots."
        return [Section("Fitted sinusoids", caption, _plot_sinusoids(learner, examples, steps))]
    if examples[0].support_x.ndim != 4:
        return []
    caption = (
        f"The first test task, up to {MAX_CLASSES} of its classes, as the model sees it. "
        "Under each query is its predicted class."
    )
    return [Section("An example episode", caption, _plot_episode(learner, examples[0], steps))]


def _plot_learning_curves(history: Sequence[Mapping[str, Any]], metric: str, best: int) -> Figure:
    figure, (training, validation) = panels(2)
    training.plot([row["iteration"] for row in history], [row["loss"] for row in history], color=BLUE, marker=".", ms=3)
    training.set(title="Training", xlabel="iteration", ylabel="loss")
    log_scale(training)
    rows = [row for row in history if "validation" in row]
    means, spreads = (np.array([row["validation"][key] for row in rows], dtype=float) for key in ("mean", "ci95"))
    validation.errorbar([row["iteration"] for row in rows], means, spreads, color=BLUE, marker="o", ms=4, capsize=2)
    validation.axvline(best, color=ORANGE, linestyle=":", label="best checkpoint")
    validation.set(title="Validation", xlabel="iteration", xlim=training.get_xlim())
    if metric == "accuracy":
        validation.set_ylabel("accuracy")
        validation.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        validation.set_ylabel(metric.upper())
    validation.legend()
    for axes in (training, validation):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def _plot_adaptation(scores: Mapping[int, Score], trained_steps: int) -> Figure:
    figure, (axes,) = panels(1)
    metric = next(iter(scores.values())).metric
    errors = [100 * (1 - score.mean) if metric == "accuracy" else score.mean for score in scores.values()]
    spreads = [score.ci95 * (100 if metric == "accuracy" else 1) for score in scores.values()]
    axes.errorbar(list(scores), errors, spreads, color=BLUE, marker="o", ms=4, capsize=2)
    axes.axvline(trained_steps, color=ORANGE, linestyle=":", label="steps in training")
    axes.set(xlabel="adaptation steps", ylabel="error, %" if metric == "accuracy" else metric.upper())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    log_scale(axes)
    axes.legend()
    return figure


def _plot_diagonals(by_layer: Mapping[str, Tensor], index: str) -> Figure:
    figure, all_axes = panels(len(by_layer))
    for axes, (name, diagonal) in zip(all_axes, by_layer.items(), strict=True):
        axes.axhline(1, color=GREY, linestyle="--", linewidth=1)
        axes.plot(range(1, len(diagonal) + 1), diagonal.numpy(), color=BLUE, marker="o", ms=3, linewidth=1)
        axes.set(title=name, xlabel=index, ylabel="M")
        axes.set_ylim(bottom=0, top=1.08 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def _plot_sinusoids(learner: Learner, episodes: Sequence[Episode], steps: int | None) -> Figure:
    figure, all_axes = panels(len(episodes))
    for axes, episode in zip(all_axes, episodes, strict=True):
        order = episode.query_x[:, 0].argsort()
        x, y = episode.query_x[order, 0].numpy(), episode.query_y[order, 0].numpy()
        before, after = (predicted[order, 0].numpy() for predicted in learner.predict_queries(episode, [0, steps]))
        axes.plot(x, y, color="black", linewidth=1, label="true function")
        if steps is not None:
            axes.plot(x, before, color=GREY, linestyle="--", label="before adapting")
        axes.plot(x, after, color=BLUE, linewidth=2, label="fitted" if steps is None else f"after {steps} steps")
        axes.scatter(episode.support_x.numpy(), episode.support_y.numpy(), 22, ORANGE, zorder=3, label="support set")
        axes.set(xlabel="x", ylabel="y")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _plot_episode(learner: Learner, episode: Episode, steps: int | None) -> Figure:
    """Draw a row per class: its support images, then its queries with their predicted classes."""
    predictions = learner.predict_queries(episode, [steps])[0].argmax(1)
    labels = episode.support_y.unique().tolist()[:MAX_CLASSES]
    shots = min(MAX_SHOTS, int(episode.support_y.bincount()[labels].min()))
    queries = min(MAX_QUERIES, int((episode.query_y == 0).sum()))
    figure = Figure(figsize=(0.9 * (shots + queries) + 0.9, 1.02 * len(labels) + 0.3), layout="constrained")
    grid = figure.subplots(len(labels), shots + 1 + queries, width_ratios=[1] * shots + [0.2] + [1] * queries)
    for label, row in zip(labels, grid, strict=True):
        asked = torch.nonzero(episode.query_y == label)[:queries, 0]
        images = [*episode.support_x[episode.support_y == label][:shots], *episode.query_x[asked]]
        for axes, image in zip([*row[:shots], *row[shots + 1 :]], images, strict=True):
            axes.imshow(image.permute(1, 2, 0).squeeze(2).numpy(), cmap="gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
        for axes, predicted in zip(row[shots + 1 :], predictions[asked].tolist(), strict=True):
            mark, colour = ("✓", BLUE) if predicted == label else ("✗", ORANGE)
            axes.set_xlabel(f"{mark} class {predicted + 1}", color=colour, fontsize=8, labelpad=2)
        row[0].set_ylabel(f"class {label + 1}", fontsize=9)
        row[shots].set_axis_off()
    grid[0, 0].set_title("Support", loc="left", fontsize=10)
    grid[0, shots + 1].set_title("Queries", loc="left", fontsize=10)
    return figure
