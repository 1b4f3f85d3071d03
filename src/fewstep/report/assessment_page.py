"""The page of `fewstep evaluate MODEL --out`."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fewstep.analysis.assessment import Assessment
from fewstep.analysis.cross_validation import wilson
from fewstep.report.page import Card, Section, render
from fewstep.report.style import BLUE, GREY, literal, panels

_MOST_CLASSES = 25  # in the confusion matrix
_LONGEST_TEXT = 400


def assessment_page(title: str, found: Assessment, settings: Mapping[str, Any]) -> str:
    sections = [] if found.confusion is None else [_confusion(found)]
    cards = [
        Card(
            f"{_text(each.label)}, taken for {_text(each.prediction)} ({each.probability:.0%})",
            each.input,
            **_content(shown),
        )
        for each, shown in zip(found.mistakes, found.shown, strict=True)
    ]
    caption = "The most confident first. Some may be wrong labels." if cards else "There were none."
    sections += [Section("The worst mistakes", caption, cards=cards), _calibration(found)]
    caption = (
        "Precision is the share of a class's predictions that were right. Recall is the share of its examples found."
    )
    sections.append(Section("Each class", caption, table=found.table()))
    return render(title, found.headline(), " ".join(found.sentences()), sections, settings)


def _confusion(found: Assessment) -> Section:
    counts = np.array(found.confusion)
    wrong = counts - np.diag(counts.diagonal())
    by_size = np.argsort(-(wrong + wrong.T), axis=None, kind="stable")
    in_pairs = dict.fromkeys(np.column_stack(np.unravel_index(by_size, wrong.shape)).ravel().tolist())
    shown = sorted(list(in_pairs)[:_MOST_CLASSES])
    caption = "Each row is a true class, and each column a predicted one."
    if len(shown) < len(counts):
        caption += f" These are the {len(shown)} of {len(counts):,} classes that were most often taken for one another."
    shares, counts = (each[np.ix_(shown, shown)] for each in (counts / counts.sum(1, keepdims=True).clip(1), counts))
    names = [literal(str(found.classes[at].label), 32) for at in shown]
    side = 1.6 + 0.06 * max(map(len, names)) + 0.28 * len(shown)
    figure = Figure(figsize=(side + 0.5, side), layout="constrained")
    axes = figure.add_subplot()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest", aspect="auto")
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", fontsize=8)
    axes.set_yticks(range(len(shown)), names, fontsize=8)
    axes.set(xlabel="predicted", ylabel="true")
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=8, color=colour)
    return Section("Confusion matrix", caption, figure)


def _calibration(found: Assessment) -> Section:
    figure, (axes,) = panels(1, height=3.6)
    _, stated, right = 100 * np.array(found.calibration).T
    low, high = 100 * np.array([wilson(each.accuracy * each.count, each.count) for each in found.calibration]).T
    axes.plot([0, 100], [0, 100], color=GREY, linestyle="--")
    axes.errorbar(stated, right, np.clip([right - low, high - right], 0, None), color=BLUE, fmt="o", capsize=2)
    axes.set(xlabel="probability that the model gave, %", ylabel="predictions that were right, %")
    return Section(
        "Calibration", "The points of a well calibrated model lie on the line. Bars are 95% intervals.", figure
    )


def _text(label: Any) -> str:
    return ", ".join(map(str, label)) or "no label" if isinstance(label, list) else str(label)


def _content(shown: Any) -> dict[str, str]:
    if isinstance(shown, Image.Image):
        shown.convert("RGB").save(picture := io.BytesIO(), "JPEG", quality=90)
        return {"picture": "data:image/jpeg;base64," + base64.b64encode(picture.getvalue()).decode()}
    text = shown or ""
    return {"text": text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"}
