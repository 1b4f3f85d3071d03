"""Linear fits with an intercept, in which every class counts equally whatever its size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fewstep.heads.base import LinearHead
from fewstep.heads.fitted import LinearMap
from fewstep.heads.ridge import Ridge

_COSINE_SCALE = 10.0  # of the logits, until they are calibrated
_MAX_BALANCED = 300  # rows, for the solvers whose time grows fast


@torch.no_grad()
def centred(head: LinearHead, x: Tensor, y: Tensor) -> LinearMap:
    """Fit the head to the features less their mean, repeating the examples of the smaller classes."""
    centre, rows = example_weights(y) @ x / len(x), balanced_indices(y)
    offset = y.mean(0) if y.is_floating_point() else 0
    fitted = head.solve(x[rows] - centre, y[rows] - offset)
    return LinearMap(fitted.weight, fitted.bias + offset - (centre @ fitted.weight).view_as(fitted.bias))


@torch.no_grad()
def ridge(penalty: float, x: Tensor, y: Tensor, balanced: bool = True) -> LinearMap:
    """Fit ridge regression. `penalty` is in units of the centred features' mean squared norm."""
    head = Ridge(penalty, normalize=True)
    if y.is_floating_point():
        return centred(head, x, y)
    targets = head.log_scale.exp() * F.one_hot(y).to(x)
    if not balanced:
        return centred(head, x, targets)
    weights = example_weights(y)
    centre, offset, roots = weights @ x / len(x), weights @ targets / len(x), weights.sqrt()[:, None]
    fitted = head.solve(roots * (x - centre), roots * (targets - offset))
    return LinearMap(fitted.weight, offset - centre @ fitted.weight)


@torch.no_grad()
def discriminant(shrinkage: float, x: Tensor, y: Tensor) -> LinearMap:
    """Score by cosine similarity to each class mean μₖ, after subtracting the average μ of the class means.

        logit ∝ (q − μ)ᵀ S⁻¹ (μₖ − μ) / √((μₖ − μ)ᵀ S⁻¹ (μₖ − μ))        S = RᵀR + λI

    S⁻¹ discounts the directions in which examples vary within a class.
    R holds each example less its class's mean, and λ is `shrinkage` times their mean squared norm.
    """
    means = class_means(wide := x.double(), y)[0]
    centre, residuals = means.mean(0), wide - means[y]
    offsets = (means - centre).T
    if len(x) > x.shape[1]:  # the fit depends on R only through RᵀR, so a square matrix can stand for it
        variances, axes = torch.linalg.eigh(residuals.T @ residuals)
        residuals, shrinkage = (axes * variances.clamp_min(0).sqrt()).T, shrinkage * x.shape[1] / len(x)
    weight = offsets - Ridge(shrinkage, normalize=True).solve(residuals, residuals @ offsets).weight  # λS⁻¹(μₖ − μ)
    size = (offsets * weight).sum(0) * (wide - centre).square().sum(1).mean()
    weight = torch.where(size > 0, _COSINE_SCALE * weight / size.sqrt(), 0)
    return LinearMap(weight.to(x), (-centre @ weight).to(x))


def class_means(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's mean and its size. `y` is class indices, or booleans (examples, labels)."""
    if y.ndim == 2:
        sums, sizes = y.T.to(x) @ x, y.sum(0).to(x)
    else:
        sums, sizes = x.new_zeros(int(y.max()) + 1, x.shape[1]).index_add(0, y, x), y.bincount().to(x)
    return sums / sizes.clamp_min(1)[:, None], sizes


def balanced_indices(y: Tensor) -> Tensor:
    """Return row indices that repeat the smaller classes, so that a fit does not favour the larger ones."""
    rows = torch.arange(len(y))
    if y.is_floating_point():
        return rows
    sizes = y.bincount()
    size = min(int(sizes.max()), _MAX_BALANCED // len(sizes))
    return rows.repeat_interleave((size / sizes[y]).round().long().clamp_min(1))


def example_weights(y: Tensor) -> Tensor:
    """Weigh each example by the inverse of its class's size. The weights have a mean of 1."""
    if y.is_floating_point():
        return y.new_ones(len(y))
    weights = 1 / y.bincount()[y]
    return weights / weights.mean()
