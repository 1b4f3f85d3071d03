"""Cross-validation on a support set: choosing a head, scoring it, calibrating it and finding wrong labels.

Examples that are not independent, such as near copies, share a number in `groups`. A group lies within one class, is
held out as a whole, and counts as one example. The group `FITTED_ONLY` is in every fit and is never held out.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS = 5
FEWEST_LABELS, FEWEST_VALUES = 10, 5  # held-out groups, for an estimate
FITTED_ONLY = -1
_MOST_OUTPUTS, _AMPLE = 2_000_000, 2000  # with many classes, only a sample of at least 2,000 rows is held out

Predict = Callable[[Tensor, Tensor], Tensor]  # the rows to fit to and the rows to predict → logits or values


class HeldOut(NamedTuple):
    """Predictions for `rows`, each from a fit that did not see its group."""

    rows: Tensor
    outputs: Tensor
    y: Tensor
    groups: Tensor

    def by_group(self, values: Tensor) -> Tensor:
        """Average `values`, which has one for each row, within each group."""
        _, group, sizes = self.groups.unique(return_inverse=True, return_counts=True)
        return group.bincount(values.double()) / sizes


def folds(y: Tensor, groups: Tensor) -> Tensor:
    """Return each example's fold, or −1 if it is never held out: in `FITTED_ONLY`, or in its class's only group.

    Every fold takes a run of neighbouring groups from each class. Groups of numbers go in turn to twice as many folds.
    Examples with several labels, as booleans (examples, labels), are sorted by those and go to the folds in turn.
    """
    numeric, fold = y.is_floating_point(), torch.full((len(y),), -1)
    if y.dtype == torch.bool:
        free = (groups != FITTED_ONLY).nonzero()[:, 0]
        sets = y[free].unique(dim=0, return_inverse=True)[1] if len(free) else free
        fold[free] = (sets * len(y) + groups[free]).unique(return_inverse=True)[1] % FOLDS
        return fold
    for rows in [torch.arange(len(y))] if numeric else y.argsort(stable=True).split(y.bincount().tolist()):
        if len(groups[rows].unique()) > 1:
            free = rows[groups[rows] != FITTED_ONLY]
            distinct, place = groups[free].unique(return_inverse=True)
            fold[free] = place % (2 * FOLDS) if numeric else place * FOLDS // max(len(distinct), FOLDS)
    return fold


def can_estimate(y: Tensor, groups: Tensor) -> bool:
    """Whether enough groups can be held out, from at least half of the classes."""
    tested = folds(y, groups) >= 0
    if y.is_floating_point():
        return len(groups[tested].unique()) >= FEWEST_VALUES
    return len(groups[tested].unique()) >= FEWEST_LABELS and 2 * count_classes(y[tested]) >= count_classes(y)


def count_classes(y: Tensor) -> int:
    return int(y.any(0).sum()) if y.dtype == torch.bool else len(y.unique())


def splits(y: Tensor, groups: Tensor, enough: int | None = None) -> list[tuple[Tensor, Tensor]]:
    """Return the rows to fit to and the rows to predict, for as many folds as it takes to predict `enough`."""
    if not can_estimate(y, groups):
        return []
    fold, parts = folds(y, groups), list[tuple[Tensor, Tensor]]()
    most = max(_AMPLE, _MOST_OUTPUTS // (1 if y.is_floating_point() else count_classes(y)))
    for number in fold[fold >= 0].unique():
        if sum(len(tested) for _, tested in parts) < min(enough or most, most):
            fitted, tested = (fold != number).nonzero()[:, 0], (fold == number).nonzero()[:, 0]
            parts.append((fitted, tested[:: len(tested) // most or 1]))
    return parts


def held_out(
    predict: Predict, y: Tensor, groups: Tensor, among: Tensor | None = None, enough: int | None = None
) -> HeldOut | None:
    """Cross-validate on the rows `among`, by default all. None if too few of them can be held out."""
    among = torch.arange(len(y)) if among is None else among
    if not (parts := [(among[fitted], among[tested]) for fitted, tested in splits(y[among], groups[among], enough)]):
        return None
    rows = torch.cat([tested for _, tested in parts])
    return HeldOut(rows, torch.cat([predict(*part) for part in parts]).double(), y[rows], groups[rows])


def choose(
    candidates: Mapping[str, Predict], y: Tensor, groups: Tensor, among: Tensor | None = None, enough: int | None = None
) -> str:
    """Choose the first candidate, unless another makes fewer mistakes and its loss is lower by two standard errors."""
    first, *others = candidates
    if not others or (default := held_out(candidates[first], y, groups, among, enough)) is None:
        return first
    if not y.is_floating_point() and accuracy(default) == 1:
        return first
    margins = {first: 0.0}
    for name in others:
        held = held_out(candidates[name], y, groups, among, enough)
        if held is not None and (y.is_floating_point() or accuracy(held) > accuracy(default) + 1e-9):
            gains = held.by_group(_losses(default) - _losses(held))
            margins[name] = float(gains.mean() - 2 * gains.std() / len(gains) ** 0.5)
    return max(margins, key=margins.__getitem__)


def accuracy(held: HeldOut) -> float:
    return float(held.by_group(held.outputs.argmax(1) == held.y).mean())


def nested(candidates: Mapping[str, Predict], y: Tensor, groups: Tensor) -> HeldOut | None:
    """Cross-validate the choice of a candidate too, by letting each fold make its own."""

    def predict(fitted: Tensor, tested: Tensor) -> Tensor:
        return candidates[choose(candidates, y, groups, fitted)](fitted, tested)

    return held_out(predict, y, groups)


def inverse_temperature(held: HeldOut) -> float:
    """Find the factor on the logits that makes the held-out labels likeliest.

    As in Platt's scaling, the labels of n groups are each believed only to (n + 1)/(n + 2), or a clean run would
    mean certainty. The rest of the belief goes to the likeliest other class.
    """
    logits = _centred(held.outputs)
    _, group, sizes = held.groups.unique(return_inverse=True, return_counts=True)
    count, classes = len(sizes), logits.shape[1]
    own = F.one_hot(held.y, classes)
    runner_up = F.one_hot(logits.masked_fill(own.bool(), -math.inf).argmax(1), classes)
    targets = ((count + 1) * own + runner_up).double() / (count + 2)
    weighted = logits / sizes[group, None]
    unit = 1 / max(float(logits.std()), 1e-30)
    low, high = math.log(1e-3 * unit), math.log(1e3 * unit)
    for _ in range(24):  # the loss is convex in the factor
        middle = (low + high) / 2
        slope = (((math.exp(middle) * logits).softmax(1) - targets) * weighted).sum()
        low, high = (low, middle) if slope > 0 else (middle, high)
    return math.exp((low + high) / 2)


def wilson(right: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval of a proportion."""
    z = 1.96
    centre, half = right + z**2 / 2, z * math.sqrt(right * (count - right) / count + z**2 / 4)
    return max(0.0, (centre - half) / (count + z**2)), min(1.0, (centre + half) / (count + z**2))


def suspects(held: HeldOut) -> list[tuple[int, float]]:
    """Find the rows that the others contradict, the worst first, each with the class or the value expected of it.

    A label is suspect if another class is ten times as likely and likelier than not. A number is, if it is off by ten
    times the median error and by three times the spread of the others.
    """
    if held.y.is_floating_point():
        y, guesses = held.y.double().flatten(), held.outputs.flatten()
        badness = (y - guesses).abs()
        spread = (
            (len(y) * y.var(correction=0) - (y - y.mean()).square() * len(y) / (len(y) - 1)) / (len(y) - 2)
        ).sqrt()
        flagged = (badness > 10 * badness.median()) & (badness > 3 * spread.nan_to_num())
    else:
        shares = (inverse_temperature(held) * _centred(held.outputs)).softmax(1)
        best, guesses = shares.max(1)
        badness = best / shares.gather(1, held.y[:, None])[:, 0]
        flagged = (badness > 10) & (best > 0.5)
    order = badness.argsort(descending=True)
    return [(int(held.rows[at]), guesses[at].item()) for at in order[flagged[order]]]


def _losses(held: HeldOut) -> Tensor:
    if held.y.is_floating_point():
        return (held.outputs - held.y).square().flatten()
    return F.cross_entropy(inverse_temperature(held) * _centred(held.outputs), held.y, reduction="none")


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)
