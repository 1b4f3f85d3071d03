"""Writing predictions as CSV, and an adapted model's summary as text."""

import csv
import heapq
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np

from fewstep.analysis.group_errors import use_of
from fewstep.data.tables.cells import text as cell_text
from fewstep.data.tables.schema import digits
from fewstep.deploy.classifier import Classifier
from fewstep.deploy.model import Model, Prediction

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d*\.?\d*")
_MOST_SUSPECTS = 10


class Columns(NamedTuple):
    """The further columns that flags ask for."""

    probabilities: bool
    interval: bool
    kept: Sequence[str]
    familiarity: bool = False
    top: int = 1


def write_csv(
    model: Model, predictions: Iterable[Prediction], out: TextIO, more: Columns, verbatim: bool
) -> tuple[int, int]:
    """Write predictions, and count those written and those that failed. The header waits until an input has opened."""

    def text(value: object) -> str:
        """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
        cell = str(value)
        return f"'{cell}" if not verbatim and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell

    def write(cells: list[str]) -> None:
        # Where a spreadsheet splits at semicolons or tabs, only quotes keep what follows one inside its cell.
        splits = any(mark in cell for cell in cells for mark in ";\t\r")
        csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_ALL if splits else csv.QUOTE_MINIMAL).writerow(cells)

    count = model.prediction_size
    header = ["input", *(f"prediction{place + 1 if count > 1 else ''}" for place in range(count))]
    if model.classes is not None:
        ranks = range(2, min(more.top, len(model.classes)) + 1)
        header += ["probability", *(f"{name}{rank}" for rank in ranks for name in ("prediction", "probability"))]
        header += ["familiarity"] * more.familiarity + [f"p({label})" for label in model.classes if more.probabilities]
    header += [*(["low", "high"] if more.interval else []), *map(text, more.kept)]
    precision = model.significant_digits
    written = failed = 0
    for each in predictions:
        if written + failed == 0:
            write(header)
        kept = [text(cell_text(each.kept[name])) for name in more.kept] if each.kept else []
        if each.error is not None:
            failed += 1
        elif each.probabilities is None:
            values = [*np.ravel(each.prediction), *([each.low, each.high] if more.interval else [])]
            write([text(each.input), *(f"{value:.{precision}g}" for value in values), *kept])
        else:
            write([text(each.input), *_class_cells(model, each, more, text), *kept])
        written += each.error is None
    if written + failed == 0:
        write(header)
    return written, failed


def _class_cells(model: Model, found: Prediction, more: Columns, text: Callable[[object], str]) -> list[str]:
    assert model.classes is not None and found.probabilities is not None
    label = found.prediction
    if isinstance(model, Classifier) and model.label_sets and label is not None:
        label = (model.label_sets["separator"] or ";").join(map(str, label))
    likeliest = heapq.nlargest(more.top, zip(model.classes, found.probabilities, strict=True), key=lambda pair: pair[1])
    cells = []
    for name, share in [(label, found.probability), *likeliest[1:]]:
        cells += ["", ""] if found.probability is None else [text(name), f"{share:.4f}"]
    shares = [found.familiarity] * more.familiarity + list(found.probabilities if more.probabilities else ())
    return cells + [f"{share:.4f}" for share in shares]


def summary_text(summary: Mapping[str, Any]) -> str:
    if summary["metric"] == "return":
        return _policy_text(summary)
    examples, tested, classifying = summary["examples"], summary["tested"], summary["metric"] == "accuracy"
    of = f" of {summary['classes']} classes" if classifying else ""
    lines = [f"Adapted to {examples:,} example(s){of}, by {summary['method']} on {summary['backbone']}."]
    if "errors" in summary:
        lines = _groups_lines(summary)
    elif summary["mean"] is None:
        lines.append(summary["no_estimate"])
        if classifying and not summary["calibrated"]:
            lines.append("The probabilities are not calibrated.")
    elif classifying:
        lines.append(
            f"Estimated accuracy: {summary['mean']:.0%} (95% interval {summary['low']:.0%} to {summary['high']:.0%}), "
            f"by cross-validation on {tested:,} examples. Guessing one class would get {summary['baseline']:.0%}."
        )
        if "f1" in summary:
            lines.append(
                f"An example counts as right if all its labels are. F1 over the labels is {summary['f1']:.0%}."
            )
        lines.append("The probabilities are calibrated on the same folds.")
    else:
        lines.append(
            f"Estimated MSE: {summary['mean']:.3g}, by cross-validation on {tested:,} rows. "
            f"Predicting their mean would get {summary['baseline']:.3g}."
        )
    lines += summary["notes"]
    for suspect in summary["suspects"][:_MOST_SUSPECTS]:
        label, expected = suspect["label"], suspect["expected"]
        if classifying:
            label, expected = repr(label), repr(expected)
        else:
            label, expected = (f"{each:.{digits(each, abs(label - expected), 3)}g}" for each in (label, expected))
        lines.append(f"Possibly mislabelled: {suspect['input']} has {label}, but the others suggest {expected}.")
    if (more := len(summary["suspects"]) - _MOST_SUSPECTS) > 0:
        lines.append(f"--json lists {more} more.")
    return "\n".join(lines)


def _groups_lines(summary: Mapping[str, Any]) -> list[str]:
    lines = [f"The model has {summary['examples']:,} row(s) of {summary['tasks']:,} group(s)."]
    for each in summary["errors"]:
        if "mse" in each:
            score = f"RMSE for {use_of(each['in_order'])}: {each['mse'] ** 0.5:.3g} (MSE {each['mse']:.3g})"
        else:
            score = f"accuracy for {use_of(each['in_order'])}: {each['accuracy']:.0%} (log loss {each['log_loss']:.3f})"
        most = each["most_rows"]
        known = f"up to {most} known rows" if summary["examples"] > most * summary["tasks"] else "as many known rows"
        lines.append(f"Estimated {score}, from {each['groups']:,} held-out groups of the run with {known}.")
    return lines if summary["errors"] else [*lines, summary["no_estimate"]]


def _policy_text(summary: Mapping[str, Any]) -> str:
    before, after = summary["by_steps"][0], summary["by_steps"][-1]
    return (
        f"Adapted by {summary['method']}, in {summary['steps']} step(s) of {summary['rollouts']} episodes.\n"
        f"While it explores, its mean return went from {before:.4g} to {after:.4g}. "
        f"With its likeliest actions, which the model gives, it is {summary['mean']:.4g}."
    )
