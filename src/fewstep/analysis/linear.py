"""Linear rules with an intercept, fitted to fixed features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewstep.heads.base import Head, Rule
from fewstep.heads.ridge import Ridge

_COSINE_SCALE = 10.0  # of the logits, until they are calibrated
_MOST_EVENED = 300  # rows, for the solvers whose time grows fast


@torch.no_grad()
def centred(head: Head, x: Tensor, y: Tensor) -> Rule:
    """The head on features about their mean. Every class counts about equally, whatever its size."""
    centre, rows = _weights(y) @ x / len(x), balanced_indices(y)
    offset = y.mean(0) if y.is_floating_point() else 0
    rule = head.fit(x[rows] - centre, y[rows] - offset)
    return Rule(rule.weight, rule.bias + offset - (centre @ rule.weight).view_as(rule.bias))


@torch.no_grad()
def ridge(penalty: float, x: Tensor, y: Tensor, balanced: bool = True) -> Rule:
    """`penalty` is in units of the centred features' mean squared norm. If `balanced`, every class counts equally."""
    head = Ridge(penalty, normalize=True)
    if y.is_floating_point():
        return centred(head, x, y)
    targets = head.log_scale.exp() * F.one_hot(y).to(x)
    if not balanced:
        return centred(head, x, targets)
    weights = _weights(y)
    centre, offset, roots = weights @ x / len(x), weights @ targets / len(x), weights.sqrt()[:, None]
    rule = head.fit(roots * (x - centre), roots * (targets - offset))
    return Rule(rule.weight, offset - centre @ rule.weight)


@torch.no_grad()
def discriminant(shrinkage: float, x: Tensor, y: Tensor) -> Rule:
    """The cosine to each class's mean μₖ, about the mean μ of those, with the variation within classes discounted.

        logit ∝ (q − μ)ᵀ S⁻¹ (μₖ − μ) / √((μₖ − μ)ᵀ S⁻¹ (μₖ − μ))        S = RᵀR + λI

    R holds each example less its class's mean, and λ is `shrinkage` times their mean squared norm.
    """
    wide, members = x.double(), F.one_hot(y).double()
    means = members.T @ wide / members.sum(0)[:, None]
    centre, residuals = means.mean(0), wide - means[y]
    offsets = (means - centre).T
    weight = offsets - Ridge(shrinkage, normalize=True).fit(residuals, residuals @ offsets).weight  # λS⁻¹(μₖ − μ)
    size = (offsets * weight).sum(0) * (wide - centre).square().sum(1).mean()
    weight = torch.where(size > 0, _COSINE_SCALE * weight / size.sqrt(), 0)
    return Rule(weight.to(x), (-centre @ weight).to(x))


def balanced_indices(y: Tensor) -> Tensor:
    """Row numbers in which the smaller classes come again, so that a fit does not favour the larger ones."""
    rows = torch.arange(len(y))
    if y.is_floating_point():
        return rows
    sizes = y.bincount()
    size = min(int(sizes.max()), _MOST_EVENED // len(sizes))
    return rows.repeat_interleave((size / sizes[y]).round().long().clamp_min(1))


def _weights(y: Tensor) -> Tensor:
    """For each example, with a mean of 1."""
    if y.is_floating_point():
        return y.new_ones(len(y))
    weights = 1 / y.bincount()[y]
    return weights / weights.mean()
