"""What a support set tells of itself: which head suits it, how good the result is, and which labels look wrong."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS = 5
FEWEST_LABELS, FEWEST_VALUES = 10, 5  # held-out predictions, for an estimate

Predict = Callable[[Tensor, Tensor], Tensor]  # the rows to fit to and the rows to predict → logits or values


class HeldOut(NamedTuple):
    """Predictions for `rows`, each from a fit that did not see it."""

    rows: Tensor
    outputs: Tensor
    y: Tensor


def folds(y: Tensor) -> Tensor:
    """Each example's fold, or −1 for the only one of its class.

    Every fold takes a run of neighbours from each class, since neighbouring files are often near copies, and would
    flatter each other. Numbers are dealt in turn to twice as many folds.
    """
    if y.is_floating_point():
        return torch.arange(len(y)) % (2 * FOLDS) if len(y) > 1 else torch.tensor([-1])
    sizes = y.bincount()
    place = torch.empty_like(y)
    place[y.argsort(stable=True)] = torch.arange(len(y)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    return torch.where(sizes[y] > 1, place * FOLDS // sizes[y].clamp_min(FOLDS), -1)


def held_out(predict: Predict, y: Tensor, among: Tensor | None = None) -> HeldOut | None:
    """Cross-validate on the rows `among`, by default all. None if too few of them can be held out."""
    among = torch.arange(len(y)) if among is None else among
    fold = folds(y[among])
    if (fold >= 0).sum() < (FEWEST_VALUES if y.is_floating_point() else FEWEST_LABELS):
        return None
    parts = [(among[fold != number], among[fold == number]) for number in fold[fold >= 0].unique()]
    rows = torch.cat([tested for _, tested in parts])
    return HeldOut(rows, torch.cat([predict(*part) for part in parts]).double(), y[rows])


def choose(candidates: Mapping[str, Predict], y: Tensor, among: Tensor | None = None) -> str:
    """The first candidate, unless another makes fewer mistakes and its loss is lower by two standard errors."""
    first, *others = candidates
    if not others or (default := held_out(candidates[first], y, among)) is None:
        return first
    margins = {first: 0.0}
    for name in others:
        held = held_out(candidates[name], y, among)
        if held is not None and (y.is_floating_point() or right(held) > right(default)):
            gains = _losses(default) - _losses(held)
            margins[name] = float(gains.mean() - 2 * gains.std() / len(gains) ** 0.5)
    return max(margins, key=margins.__getitem__)


def right(held: HeldOut) -> int:
    return int((held.outputs.argmax(1) == held.y).sum())


def nested(candidates: Mapping[str, Predict], y: Tensor) -> HeldOut | None:
    """The choice of candidate is part of what is tested, so each fold makes its own."""
    return held_out(lambda fitted, tested: candidates[choose(candidates, y, fitted)](fitted, tested), y)


def sharpness(held: HeldOut) -> float:
    """The factor on the logits that makes the held-out labels likeliest.

    As in Platt's scaling, n labels are each believed only to (n + 1)/(n + 2), or a clean run would mean certainty.
    The rest of the belief goes to the likeliest other class.
    """
    logits = _centred(held.outputs)
    count, classes = logits.shape
    own = F.one_hot(held.y, classes)
    rival = F.one_hot(logits.masked_fill(own.bool(), -math.inf).argmax(1), classes)
    targets = ((count + 1) * own + rival).double() / (count + 2)
    unit = 1 / max(float(logits.std()), 1e-30)
    low, high = math.log(1e-3 * unit), math.log(1e3 * unit)
    for _ in range(24):  # the loss is convex in the factor
        middle = (low + high) / 2
        slope = (((math.exp(middle) * logits).softmax(1) - targets) * logits).sum()
        low, high = (low, middle) if slope > 0 else (middle, high)
    return math.exp((low + high) / 2)


def wilson(right: int, count: int) -> tuple[float, float]:
    """The 95% interval of a proportion."""
    z = 1.96
    centre, half = right + z**2 / 2, z * math.sqrt(right * (count - right) / count + z**2 / 4)
    return max(0.0, (centre - half) / (count + z**2)), min(1.0, (centre + half) / (count + z**2))


def suspects(held: HeldOut) -> list[tuple[int, float]]:
    """The rows that the others contradict, the worst first, each with the class or the value that those give it.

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
        shares = (sharpness(held) * _centred(held.outputs)).softmax(1)
        best, guesses = shares.max(1)
        badness = best / shares.gather(1, held.y[:, None])[:, 0]
        flagged = (badness > 10) & (best > 0.5)
    return [(int(held.rows[at]), guesses[at].item()) for at in badness.argsort(descending=True) if flagged[at]]


def _losses(held: HeldOut) -> Tensor:
    if held.y.is_floating_point():
        return (held.outputs - held.y).square().flatten()
    return F.cross_entropy(sharpness(held) * _centred(held.outputs), held.y, reduction="none")


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)
