"""The report of a run of reinforcement learning."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fewstep.analysis.comparison import steps_text
from fewstep.learners.maml import MAML
from fewstep.report.page import Section, render
from fewstep.report.run_page import preconditioner_section, training_time
from fewstep.report.style import BLUE, GREY, ORANGE, panels
from fewstep.training.evaluation import Score

Array = NDArray[Any]
Paths = Sequence[Sequence[Array]]  # by task and episode: (time, 2)

_MAX_PATHS = 5


def policy_page(
    *,
    title: str,
    score: Score,
    result: Mapping[str, Any],
    settings: Mapping[str, Any],
    history: Sequence[Mapping[str, Any]],
    by_steps: Sequence[Score],
    learner: MAML,
    behaviour: Sequence[Section],
) -> str:
    curves = Section(
        "Return against iterations",
        "On the training tasks before and after adapting, averaged since the previous point. Validation "
        "is after adapting, on the same held-out tasks each time, with 95% intervals.",
        _by_iterations(history, result["iteration"]),
    )
    steps = Section(
        "Return against adaptation steps",
        "The best checkpoint on the test tasks, with 95% intervals. Each step learns from new episodes.",
        _by_steps(by_steps, learner.steps),
    )
    summary = (
        f"After {steps_text(result['steps'])} on {result['rollouts']} episodes each, and not discounted. The mean "
        f"and 95% interval over {score.episodes} new tasks, for the checkpoint of iteration {result['iteration']:,}."
        f"{training_time(history, result['engine'])}"
    )
    sections = [curves, steps, *behaviour, *preconditioner_section(learner)]
    return render(title, f"Test {score}", summary, sections, settings)


def paths_section(goals: Sequence[Array], before: Paths, after: Paths, steps: int) -> Section:
    figure, all_axes = panels(len(goals), height=2.9)
    shown = [(own[:_MAX_PATHS], adapted[:_MAX_PATHS]) for own, adapted in zip(before, after, strict=True)]
    reach = max(0.6, 1.05 * max(abs(path).max() for pair in shown for paths in pair for path in paths))
    for axes, goal, pair in zip(all_axes, goals, shown, strict=True):
        for paths, (colour, label) in zip(pair, _colours_and_labels(steps), strict=True):
            for index, path in enumerate(paths):
                axes.plot(*path.T, color=colour, linewidth=0.8, alpha=0.7, label="" if index else label)
        axes.plot(0, 0, "o", color="black", ms=4, label="start")
        axes.plot(*goal, "*", color=ORANGE, ms=14, markeredgecolor="white", label="goal")
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    _legend(figure, all_axes[0])
    caption = f"Up to {_MAX_PATHS} episodes on each of the first test tasks. Only the rewards tell where the goal is."
    return Section("Paths before and after adapting", caption, figure)


def velocity_sections(
    tasks: Sequence[float], before: Array, after: Array, seconds: float, steps: int, targets: bool
) -> list[Section]:
    """Plot velocities (time, tasks, episodes), `seconds` apart. A task is a target velocity, or a direction."""
    order = np.argsort(tasks)
    shown = [order[0], order[len(order) // 2], order[-1]] if targets else list(range(len(tasks)))
    figure, all_axes = panels(len(shown))
    for axes, task in zip(all_axes, shown, strict=True):
        for velocities, (colour, label) in zip((before, after), _colours_and_labels(steps), strict=True):
            times, own = seconds * np.arange(len(velocities)), velocities[:, task]
            axes.plot(times, own.mean(1), color=colour, label=label)
            axes.fill_between(times, *np.percentile(own, [25, 75], axis=1), color=colour, alpha=0.2, linewidth=0)
        if targets:
            axes.axhline(tasks[task], color=ORANGE, linestyle="--", label="target")
        else:
            axes.axhline(0, color="black", linewidth=0.8)
        way = "forward" if tasks[task] > 0 else "backward"
        axes.set(title=f"target {tasks[task]:.2f} m/s" if targets else f"target: {way}", xlabel="seconds")
        axes.sharey(all_axes[0])
    all_axes[0].autoscale()
    all_axes[0].set_ylabel("velocity, m/s")
    _legend(figure, all_axes[0])
    caption = "On test tasks: the mean of the episodes, and their middle half."
    sections = [Section("Velocity during an episode", caption, figure)]
    if targets:
        sections.append(_targets_section(tasks, before, after, steps))
    return sections


def each_task_section(before: Array, after: Array, steps: int) -> Section:
    figure, (axes,) = panels(1, height=4)
    axes.scatter(before, after, 18, BLUE)
    middle = float(np.nanmean(before))
    axes.axline((middle, middle), slope=1, color=GREY, linestyle="--", linewidth=1)
    axes.set(xlabel="return before adapting", ylabel=f"return after {steps_text(steps)}")
    return Section("Each task before and after adapting", "Adapting helped the test tasks above the line.", figure)


def _targets_section(tasks: Sequence[float], before: Array, after: Array, steps: int) -> Section:
    figure, (axes,) = panels(1, height=3.6)
    axes.plot([0, 2], [0, 2], color=ORANGE, linestyle="--", label="target")
    for velocities, (colour, label) in zip((before, after), _colours_and_labels(steps), strict=True):
        axes.scatter(tasks, velocities[len(velocities) // 2 :].mean((0, 2)), 22, colour, label=label)
    axes.set(xlabel="target, m/s", ylabel="velocity, m/s")
    _legend(figure, axes)
    caption = f"The first {len(tasks)} test tasks: the mean velocity in the second half of their episodes."
    return Section("Velocity against its target", caption, figure)


def _by_iterations(history: Sequence[Mapping[str, Any]], best: int) -> Figure:
    figure, (axes,) = panels(1, height=3.8)
    iterations = [row["iteration"] for row in history]
    for key, colour, label in (("return_before", GREY, "before adapting"), ("return", BLUE, "after adapting")):
        axes.plot(iterations, [row[key] for row in history], color=colour, linewidth=1, label=label)
    rows = [row for row in history if "validation" in row]
    means, spreads = (np.array([row["validation"][key] for row in rows], dtype=float) for key in ("mean", "ci95"))
    axes.errorbar([row["iteration"] for row in rows], means, spreads, fmt="o", color="black", ms=3, label="validation")
    axes.axvline(best, color=ORANGE, linestyle=":", label="best checkpoint")
    axes.set(xlabel="iteration", ylabel="return")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    low, high = axes.dataLim.intervaly
    if low < 5 * high < 0:  # costs fall through orders of magnitude
        axes.set_yscale("symlog", linthresh=-high / 10)
        axes.set_ylim(1.1 * low, high / 1.1)
        ticks = [-digit * 10.0**power for power in range(-6, 9) for digit in (1, 2, 5)]
        ticks = [tick for tick in ticks if low <= tick <= high]
        axes.set_yticks(ticks, [f"{tick:g}".replace("-", "−") for tick in ticks])
    _legend(figure, axes)
    return figure


def _by_steps(scores: Sequence[Score], trained_steps: int) -> Figure:
    figure, (axes,) = panels(1)
    means, spreads = [score.mean for score in scores], [score.ci95 for score in scores]
    axes.errorbar(range(len(scores)), means, spreads, color=BLUE, marker="o", ms=4, capsize=2)
    axes.axvline(trained_steps, color=ORANGE, linestyle=":", label="steps in training")
    axes.set(xlabel="adaptation steps", ylabel="return")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def _colours_and_labels(steps: int) -> list[tuple[str, str]]:
    return [(GREY, "before adapting"), (BLUE, f"after {steps_text(steps)}")]


def _legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False, fontsize=9)
