"""The report of a comparison."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fewstep.analysis.comparison import BY_STEPS, CLOCKS, Comparison
from fewstep.errors import option
from fewstep.report.page import Section, as_text, render
from fewstep.report.style import BLUE, GREY, line_style, log_scale, metric_axis, panels


def comparison_page(title: str, comparison: Comparison, settings: Mapping[str, Mapping[str, Any]]) -> str:
    """Render the page. `settings` holds, for each method, the settings that it uses."""
    tables = comparison.tables()
    sections = [Section("Methods", "Small marks are single seeds.", _means(comparison), tables["Methods"])]
    if "Paired differences" in tables:
        caption = (
            "Each difference is on the same task and seed, which removes much of the noise. Grey ones are within "
            "noise. The times say when each method first reaches the weaker one's best validation score. "
            f"A lower {option('validate_every')} makes them more precise."
        )
        sections.append(Section("Paired differences", caption, _differences(comparison), tables["Paired differences"]))
    if BY_STEPS in tables:
        caption = "Each step learns from new episodes. Step 0 is before any adapting."
        sections.append(Section(BY_STEPS, caption, _by_steps(comparison), tables[BY_STEPS]))
    caption = "Means over the seeds. The time leaves out validating, and includes any compiling."
    sections.append(Section("Validation against training time", caption, _curves(comparison)))
    names = dict.fromkeys(name for own in settings.values() for name in own if name not in ("method", "seed"))
    cells = {name: [as_text(own.get(name, "")) for own in settings.values()] for name in names}
    if differing := [[name, *row] for name, row in cells.items() if len(set(row)) > 1]:
        caption = "The recipe's defaults for each method. A cell is empty where the method has no such setting."
        sections.append(Section("Settings that differ", caption, table=[["", *settings], *differing]))
    shared = {name: row[0] for name, row in cells.items() if len(set(row)) == 1}
    return render(title, "", f"{comparison.heading()} {comparison.caveat()}", sections, shared)


def _means(comparison: Comparison) -> Figure:
    entries, (unit, label) = comparison.entries, metric_axis(comparison.metric)
    figure, (axes,) = panels(1, height=1 + 0.36 * len(entries))
    for index, entry in enumerate(entries):
        mean, spread = unit * entry.estimate.mean, unit * entry.estimate.ci95
        axes.errorbar(mean, index, xerr=spread, fmt="o", color=BLUE, capsize=3)
        axes.plot(unit * entry.scores.mean(1), [index + 0.25] * len(entry.scores), "|", color="black", ms=5)
    axes.set_yticks(range(len(entries)), [entry.method for entry in entries])
    axes.set(xlabel=f"test {label}", ylim=(len(entries) - 0.4, -0.6))
    return figure


def _differences(comparison: Comparison) -> Figure:
    pairs, (unit, label) = comparison.differences(), metric_axis(comparison.metric)
    figure, (axes,) = panels(1, height=1 + 0.26 * len(pairs))
    axes.axvline(0, color="black", linewidth=1)
    for index, pair in enumerate(pairs):
        colour = GREY if pair.better is None else BLUE
        axes.errorbar(
            unit * pair.estimate.mean, index, xerr=unit * pair.estimate.ci95, fmt="o", color=colour, capsize=3
        )
    axes.set_yticks(range(len(pairs)), [f"{pair.first.method} − {pair.second.method}" for pair in pairs])
    axes.set(xlabel=f"difference in {label.replace('%', 'points')}", ylim=(len(pairs) - 0.4, -0.6))
    return figure


def _by_steps(comparison: Comparison) -> Figure:
    figure, (axes,) = panels(1, height=3.6)
    for index, entry in enumerate(comparison.entries):
        found, offset = entry.by_steps, 0.04 * (index - (len(comparison.entries) - 1) / 2)
        points = [k + offset for k in range(len(found))], [each.mean for each in found], [each.ci95 for each in found]
        axes.errorbar(*points, capsize=2, label=entry.method, **line_style(index))
    axes.set(xlabel="adaptation steps", ylabel="test return")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure


def _curves(comparison: Comparison) -> Figure:
    figure, (axes,) = panels(1, height=max(3.6, 0.22 * len(comparison.entries)))
    unit, label = metric_axis(comparison.metric)
    for index, entry in enumerate(comparison.entries):
        seconds, scores = entry.clocks[CLOCKS[0]].mean(0), unit * entry.validation.mean(0)
        axes.plot(seconds, scores, label=entry.method, **line_style(index))
    axes.set(xlabel="seconds of training", ylabel=f"validation {label}")
    axes.set_xlim(left=0)
    if comparison.metric == "mse":
        log_scale(axes)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure
