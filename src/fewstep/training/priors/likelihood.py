"""The loss that fits a prior to blocks of rows."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep.heads.gaussian_process.posterior import Rows, class_sites

# The precision of the normal prior on each weight. Those that are not listed are logarithms, held near their start.
_PRECISIONS = {"linear": 0.1, "first": 1.0, "second": 3.0, "spread_slopes": 10.0, "factors": 0.3}
_LOG_PRECISION = 0.3


def numbers_loss(rows: Rows, y: Tensor, added: Tensor, freedom: Tensor, known: int) -> Tensor:
    """Each member's negative log likelihood, summed over its blocks. `added` is the outliers' further noise.

    It is the mean of two. One is of a block's rows together, which is what a mixed model maximises. The other is of
    each later row given only the first `known`, which is how the prior will be used, and matters where its form is
    wrong. The Cholesky factor gives both.
    """
    present, residuals = rows.present, torch.where(rows.present, y - rows.terms.mean.mT, 0.0)
    lower, freedom = rows.cholesky(rows.terms.noise.mT + added), freedom[..., None]
    whitened = torch.linalg.solve_triangular(lower, residuals[..., None], upper=False)
    squares, log_determinant = (
        whitened[..., 0].square(),
        2 * lower.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True),
    )
    joint = _student(squares.sum(-1, keepdim=True), log_determinant, present.sum(-1, keepdim=True), freedom)
    factor = (freedom + squares[..., :known].sum(-1, keepdim=True)) / (freedom + known)
    errors = residuals[..., known:] - (lower[..., known:, :known] @ whitened[..., :known, :])[..., 0]
    variance = factor * lower[..., known:, known:].square().sum(-1)
    later = _student(errors.square() / variance, variance.log(), 1, freedom + known) * present[..., known:]
    return (joint.sum((1, 2, 3)) + later.sum((1, 2, 3))) / 2


def classes_loss(rows: Rows, signs: Tensor) -> Tensor:
    """A loss with the gradient of each member's negative log marginal likelihood, and with no meaning of its own."""
    values, noise = class_sites(rows, signs, rounds=3)
    residuals, lower = torch.where(rows.present, values - rows.terms.mean.mT, 0.0), rows.cholesky(noise)
    whitened = torch.linalg.solve_triangular(lower, residuals[..., None], upper=False)[..., 0]
    return (whitened.square() / 2 + lower.diagonal(dim1=-2, dim2=-1).log()).sum((1, 2, 3))


def penalty(weights: Mapping[str, Tensor], start: Mapping[str, Tensor]) -> Tensor:
    """Each member's negative log prior."""
    terms = [
        _PRECISIONS[name] * weight.square() if name in _PRECISIONS else _LOG_PRECISION * (weight - start[name]).square()
        for name, weight in weights.items()
    ]
    return torch.stack([each.sum((1, 2)) for each in terms]).sum(0) / 2


def _student(square: Tensor, log_determinant: Tensor, count: Tensor | int, freedom: Tensor) -> Tensor:
    """The negative log density of a t distribution with `freedom` + 2 degrees, from the terms of its covariance."""
    half = freedom / 2 + 1
    constant = half.lgamma() - (half + count / 2).lgamma() + count / 2 * (math.pi * freedom).log()
    return constant + log_determinant / 2 + (half + count / 2) * (square / freedom).log1p()
