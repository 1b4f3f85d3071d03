"""Measures of how tightly features cluster by class. Each is a differentiable function of tensors.

`r_fc` and `r_hv` are the paper's formulas. `quadruple_fc` and `quadruple_hv` are on the scale of its tables, where pure
high-dimensional noise scores 4 and 2, and are the ones to add to a loss. Lower is tighter.

Reference: Goldblum et al. 2020, "Unraveling Meta-Learning: Understanding Feature Representations for Few-Shot Tasks".
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fewstep.data.labels import check_labels, holds_values
from fewstep.errors import FewstepError, check_count

__all__ = ["cka", "epsilon", "one_shot_bound", "quadruple_fc", "quadruple_hv", "r_fc", "r_hv"]

_FLOOR = 1e-7  # a denominator is at least this share of its numerator, so equal class means score 10⁷, not infinity


class _TooFewError(FewstepError):
    """The examples are too few to measure."""


def r_fc(features: Tensor, labels: Tensor) -> Tensor:
    """Measure feature clustering over C classes with N examples each. It grows with C.

        R_FC = (C / N) · Σᵢⱼ ‖fᵢⱼ − μᵢ‖² / Σᵢ ‖μᵢ − μ‖²

    `features` is (examples, ...), and `labels` has each example's class. Classes of unequal size count equally.

    Examples:
        >>> points = torch.tensor([[0.0, 0.0], [0.0, 2.0], [4.0, 0.0], [4.0, 2.0]])
        >>> round(r_fc(points, torch.tensor([0, 0, 1, 1])).item(), 4)
        0.5
    """
    features = _checked(features, labels)
    _, numbers, counts = labels.unique(return_inverse=True, return_counts=True)
    if len(counts) < 2:
        raise _TooFewError("R_FC needs examples of at least two classes.")
    means = features.new_zeros(len(counts), features.shape[1]).index_add(0, numbers, features) / counts[:, None]
    within = (_squared(features - means[numbers]) / counts[numbers]).sum()
    return _ratio(len(counts) * within, _squared(means - means.mean(0)).sum())


def r_hv(a: Tensor, a2: Tensor, b: Tensor, b2: Tensor) -> Tensor:
    """Measure hyperplane variation, from 0 to 1, for `a` and `a2` of one class and `b` and `b2` of another.

        R_HV = ‖d − d′‖ / (‖d‖ + ‖d′‖)        d = a − b        d′ = a′ − b′

    Each argument is (..., features), and the result is (...).

    Examples:
        >>> r_hv(*torch.tensor([[0.0, 0.0], [0.0, 2.0], [4.0, 0.0], [4.0, 2.0]])).item()
        0.0
    """
    first, second = a - b, a2 - b2
    return _ratio((first - second).norm(dim=-1), first.norm(dim=-1) + second.norm(dim=-1))


def quadruple_fc(features: Tensor, labels: Tensor, *, rounds: int = 1) -> Tensor:
    """Return the mean R_FC of quadruples, which are two examples from each of two classes.

    The arguments are those of `r_fc`. Each of the `rounds` forms about one quadruple per example, by a fixed shuffle.
    Classes with one example are left out.
    """
    return mean_over_quadruples(_fc_of_four, features, labels, rounds)


def quadruple_hv(features: Tensor, labels: Tensor, *, rounds: int = 1) -> Tensor:
    """Return the mean (2·R_HV)² of the same quadruples as `quadruple_fc`, whose arguments it takes."""
    return mean_over_quadruples(lambda *four: (2 * r_hv(*four)).square(), features, labels, rounds)


def epsilon(x: Tensor, y: Tensor) -> Tensor:
    """Return the one-shot theorem's ε = (Var X + Var Y) / Var U, for the examples `x` and `y` of two classes.

    U is their even mixture, and Var is the mean squared distance from the mean. ε runs from 0 to 2.
    """
    x, y = _matrix(x), _matrix(y)
    within = _squared(x - x.mean(0)).mean() + _squared(y - y.mean(0)).mean()
    mixture = within / 2 + _squared(x.mean(0) - y.mean(0)) / 4
    return torch.where(mixture == 0, 2, _ratio(within, mixture))


def one_shot_bound(epsilon: Tensor | float) -> Tensor:
    """Return the theorem's lower bound on two-way one-shot accuracy by nearest neighbour: 1 − 32ε/(1 − ε).

    For `epsilon` of 1/33 or more the theorem says nothing, and the result is 0.
    """
    value = torch.as_tensor(epsilon)
    return torch.where(33 * value >= 1, 0, 1 - 32 * value / (1 - value))


def cka(x: Tensor, y: Tensor) -> Tensor:
    """Return the linear centred kernel alignment, from 0 to 1, of features `x` and `y` of the same examples.

    It is 1 if one is a rotation and a scaling of the other (Kornblith et al. 2019).
    """
    if len(x) != len(y):
        raise FewstepError(f"CKA needs features of the same examples, not of {len(x)} and of {len(y)}.")
    x, y = (side - side.mean(0) for side in (_matrix(x), _matrix(y)))
    x, y = (side / side.norm().clamp_min(torch.finfo(side.dtype).tiny) for side in (x, y))
    if len(x) < max(x.shape[1], y.shape[1]):  # the same value, from the smaller matrices
        x, y = x @ x.T, y @ y.T
        return _ratio((x * y).sum(), x.norm() * y.norm())
    return _ratio((x.T @ y).square().sum(), (x.T @ x).norm() * (y.T @ y).norm())


def mean_over_quadruples(measure: Callable[..., Tensor], features: Tensor, labels: Tensor, rounds: int) -> Tensor:
    """Average `measure(a, a2, b, b2)` over the quadruples that `quadruple_fc` describes."""
    features = _checked(features, labels)
    check_count("rounds", rounds)
    shuffles = np.random.default_rng(0)
    sums, counts = [], []
    for _ in range(rounds):
        order = torch.tensor(shuffles.permutation(len(labels)).tolist(), device=labels.device)
        rows, usable = _quadruples(labels[order])
        sums.append(torch.where(usable, measure(*(features.index_select(0, order[row]) for row in rows)), 0).sum())
        counts.append(usable.sum())
    if holds_values(labels) and not counts[0]:
        raise _TooFewError(
            "There is no quadruple to measure: it takes two classes with at least two examples each. "
            "Draw batches in which classes come in pairs."
        )
    return torch.stack(sums).sum() / torch.stack(counts).sum().clamp_min(1)


def _quadruples(labels: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """Return the rows of a, a′, b and b′, and which quadruples are valid. No shape depends on the labels."""
    ordered, rows = labels.long().sort(stable=True)
    following = torch.where(ordered.roll(-1) == ordered, rows.roll(-1), rows[torch.searchsorted(ordered, ordered)])
    partner = following[rows.argsort()]  # the next example of the same class, or itself if it is alone
    alone = partner == torch.arange(len(labels), device=labels.device)
    a = alone.long().argsort(stable=True)
    b = a.roll(-1)
    return (a, partner[a], b, partner[b]), ~alone[a] & ~alone[b] & (labels[a] != labels[b])


def _fc_of_four(a: Tensor, a2: Tensor, b: Tensor, b2: Tensor) -> Tensor:
    return _ratio(_squared(a - a2) + _squared(b - b2), _squared(a + a2 - b - b2) / 4)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    denominator = torch.maximum(denominator, _FLOOR * numerator)
    return numerator / torch.where(denominator < 1e-30, 1, denominator)


def _squared(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1)


def _matrix(features: Tensor) -> Tensor:
    if not isinstance(features, Tensor) or features.ndim == 0 or len(features) == 0:
        raise FewstepError("Features must be a tensor with one or more examples along its first dimension.")
    return features.reshape(len(features), -1).to(torch.promote_types(features.dtype, torch.float32))


def _checked(features: Tensor, labels: Tensor) -> Tensor:
    features = _matrix(features)
    if not isinstance(labels, Tensor) or labels.shape[:1] != features.shape[:1]:
        raise FewstepError(f"There are {len(features)} examples, so labels must be a tensor of as many.")
    check_labels(labels)
    return features
