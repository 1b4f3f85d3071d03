"""Writing predictions as CSV, and an adapted model's summary as text."""

import csv
import re
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

import numpy as np

from fewstep.data.tables.schema import digits
from fewstep.deploy.model import Model, Prediction

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d*\.?\d*")
_MOST_SUSPECTS = 10


def write_csv(
    model: Model, predictions: Iterable[Prediction], out: TextIO, every: bool, verbatim: bool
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
        header += ["probability", *(f"p({label})" for label in model.classes if every)]
    precision = model.significant_digits
    written = failed = 0
    for each in predictions:
        if written + failed == 0:
            write(header)
        if each.error is not None:
            failed += 1
        elif each.probabilities is None:
            write([text(each.input), *(f"{value:.{precision}g}" for value in np.ravel(each.prediction))])
        else:
            shares = (max(each.probabilities), *(each.probabilities if every else ()))
            write([text(each.input), text(each.prediction), *(f"{share:.4f}" for share in shares)])
        written += each.error is None
    if written + failed == 0:
        write(header)
    return written, failed


def summary_text(summary: Mapping[str, Any]) -> str:
    if summary["metric"] == "return":
        return _policy_text(summary)
    examples, tested, classifying = summary["examples"], summary["tested"], summary["metric"] == "accuracy"
    of = f" of {summary['classes']} classes" if classifying else ""
    lines = [f"Adapted to {examples:,} example(s){of}, by {summary['method']} on {summary['backbone']}."]
    if summary["mean"] is None:
        lines.append(summary["no_estimate"])
        if classifying:
            lines.append("The probabilities are not calibrated.")
    elif classifying:
        lines.append(
            f"Estimated accuracy: {summary['mean']:.0%} (95% interval {summary['low']:.0%} to {summary['high']:.0%}), "
            f"by cross-validation on {tested:,} examples. Guessing one class would get {summary['baseline']:.0%}."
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


def _policy_text(summary: Mapping[str, Any]) -> str:
    before, after = summary["by_steps"][0], summary["by_steps"][-1]
    return (
        f"Adapted by {summary['method']}, in {summary['steps']} step(s) of {summary['rollouts']} episodes.\n"
        f"While it explores, its mean return went from {before:.4g} to {after:.4g}. "
        f"With its likeliest actions, which the model gives, it is {summary['mean']:.4g}."
    )
