"""Scoring a classifier's predictions on labelled examples."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewstep.analysis.cross_validation import wilson
from fewstep.analysis.label_sets import f1

_BINS = 10
_MOST_MISTAKES = 24
_MOST_PRINTED = 20  # classes


class ClassScore(NamedTuple):
    """Precision is None for a class that was never predicted, and recall for one without examples."""

    label: Hashable
    examples: int
    precision: float | None
    recall: float | None


class Bin(NamedTuple):
    """Predictions of about the same probability, and the share of them that were right."""

    count: int  # type: ignore[assignment]
    probability: float
    accuracy: float


class Mistake(NamedTuple):
    input: str
    label: Any
    prediction: Any
    probability: float


@dataclass(frozen=True, repr=False)
class Assessment:
    """What `Classifier.evaluate` found. It prints as the command's text.

    Attributes:
        mean: the accuracy. With several labels, an example is right only if all its labels are.
        low, high: its 95% interval, in which near copies count as one example.
        f1: over all labels together, where an example can have several.
        classes: each one's number of examples, precision and recall.
        confusion: counts (true class, predicted class), in the order of `classes`. None with several labels.
        calibration: the predictions in bins of their probability.
        mistakes: the most confident ones.
        shown: the text or the picture of each of the `mistakes`, or None.
    """

    mean: float
    low: float
    high: float
    examples: int
    f1: float | None
    classes: Sequence[ClassScore]
    confusion: Sequence[Sequence[int]] | None
    calibration: Sequence[Bin]
    mistakes: Sequence[Mistake]
    shown: Sequence[Any] = field(default=(), compare=False)
    notes: Sequence[str] = ()
    metric = "accuracy"

    @property
    def calibration_error(self) -> float:
        """The mean gap between a bin's probability and its accuracy, known as the expected calibration error."""
        return sum(each.count * abs(each.probability - each.accuracy) for each in self.calibration) / self.examples

    def record(self) -> dict[str, Any]:
        """What `--json` prints."""
        plain = ("metric", "mean", "low", "high", "examples", "f1", "calibration_error", "confusion", "notes")
        lists = ("classes", "calibration", "mistakes")
        record = {name: getattr(self, name) for name in plain} | {"ci95": (self.high - self.low) / 2}
        return record | {name: [each._asdict() for each in getattr(self, name)] for name in lists}

    def headline(self) -> str:
        return f"accuracy {self.mean:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"

    def sentences(self) -> list[str]:
        stated = sum(each.count * each.probability for each in self.calibration) / self.examples
        several = f" An example is right if all its labels are. F1 is {self.f1:.1%}." if self.f1 is not None else ""
        return [
            f"Measured on {self.examples:,} examples.{several}",
            f"The mean probability of a prediction is {stated:.1%}, and the calibration error is "
            f"{100 * self.calibration_error:.1f} points.",
            *self.notes,
        ]

    def table(self, most: int | None = None) -> list[list[str]]:
        """A header and a row for each class. Of more than `most`, those with the lowest recall are given."""
        scores = list(self.classes)
        if most is not None and len(scores) > most:
            scores = sorted(scores, key=lambda each: 2 if each.recall is None else each.recall)[:most]
        rows = [
            [str(label), f"{count:,}", *("" if v is None else f"{v:.1%}" for v in shares)]
            for label, count, *shares in scores
        ]
        return [["class", "examples", "precision", "recall"], *rows]

    def __repr__(self) -> str:
        rows = self.table(_MOST_PRINTED)
        width = max(len(row[0]) for row in rows)
        lines = [self.headline(), *self.sentences(), ""]
        if len(self.classes) > _MOST_PRINTED:
            lines.append(f"The {_MOST_PRINTED} of {len(self.classes):,} classes with the lowest recall:")
        return "\n".join(lines + [row[0].ljust(width) + "".join(cell.rjust(11) for cell in row[1:]) for row in rows])


def assess(
    classes: Sequence[Hashable],
    truth: Tensor,
    chosen: Tensor,
    probability: Tensor,
    groups: Tensor,
    names: Sequence[str],
    several: bool,
) -> tuple[Assessment, list[int]]:
    """Score the `chosen` classes against the `truth`, both booleans (examples, classes). Add the mistakes' rows."""
    right, hits = (truth == chosen).all(1), (truth & chosen).sum(0).tolist()
    mean, independent = right.double().mean().item(), len(groups.unique())
    scores = [
        ClassScore(label, has, hit / got if got else None, hit / has if has else None)
        for label, hit, has, got in zip(classes, hits, truth.sum(0).tolist(), chosen.sum(0).tolist(), strict=True)
    ]
    place = (probability * _BINS).long().clamp_max(_BINS - 1)
    bins = [
        Bin(int(inside.sum()), probability[inside].mean().item(), right[inside].double().mean().item())
        for inside in (place == each for each in place.unique())
    ]
    order = probability.argsort(descending=True, stable=True)
    rows = order[~right[order]][:_MOST_MISTAKES].tolist()

    def labels(members: Tensor) -> Any:
        found = [classes[at] for at in members.nonzero()[:, 0].tolist()]
        return found if several else found[0]

    mistakes = [Mistake(names[at], labels(truth[at]), labels(chosen[at]), probability[at].item()) for at in rows]
    count, confusion = len(classes), None
    if not several:
        pairs = truth.byte().argmax(1) * count + chosen.byte().argmax(1)
        confusion = torch.bincount(pairs, minlength=count**2).view(count, count).tolist()
    interval, overall = wilson(mean * independent, independent), f1(chosen, truth) if several else None
    return Assessment(mean, *interval, len(truth), overall, scores, confusion, bins, mistakes), rows
