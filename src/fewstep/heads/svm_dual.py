"""A batched interior-point solver for the Crammer–Singer dual, with implicit gradients.

    minimise ½·tr(aᵀ G a) − ⟨Y, a⟩        subject to a ≤ C·Y, and each row of a summing to 0

With n examples and k classes, a Newton step is k + 1 systems of size n, not one of size n·k. Inside, classes come
first: a is (..., k, n).
"""

from typing import Any

import torch
from torch import Tensor

_JITTER = 1e-10  # of G's mean diagonal: duplicate features make G singular
_GAP = 1e-12  # the mean of slack × multiplier at which a problem is solved, for a solution of size 1
_MAX_ITERATIONS = 60
_TO_BOUNDARY = 0.99


def solve_dual(gram: Tensor, one_hot: Tensor, c: float) -> Tensor:
    """G (..., n, n) and Y (..., n, k), in float64 → a (..., n, k), differentiable once in G."""
    diagonal = gram.detach().diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    size = torch.where(diagonal * c < 1e-8, 1e-8 / c, diagonal)  # G / size has its solution at size · a, under size · C
    unit = gram / size + _JITTER * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    solution, barrier = _interior_point(unit.detach(), one_hot.mT, c * size)
    # The optimality conditions hold at the solution, so a Newton step from it is zero. Its derivative in G is the
    # solution's, by the implicit function theorem.
    step, _ = _Newton(unit.detach(), barrier).solve(-solution @ (unit - unit.detach()).mT)
    return ((solution + step) / size).mT


class _Newton:
    """Solves (G + diag(Dₖ))·uₖ + ν = rₖ for each class k, with Σₖ uₖ = 0."""

    def __init__(self, gram: Tensor, barrier: Tensor) -> None:
        self._inverses = torch.linalg.inv_ex(gram[..., None, :, :] + barrier.diag_embed()).inverse
        self._coupling = torch.linalg.inv_ex(self._inverses.sum(-3)).inverse

    def solve(self, right: Tensor) -> tuple[Tensor, Tensor]:
        free = self._inverses @ right[..., None]
        shift = self._coupling[..., None, :, :] @ free.sum(-3, keepdim=True)
        return (free - self._inverses @ shift)[..., 0], shift[..., 0]


# An operator, so that a trace records one call in place of a loop whose length depends on the data.
@torch.library.custom_op("fewstep::svm_dual", mutates_args=())
def _interior_point(gram: Tensor, one_hot: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Mehrotra's predictor and corrector, from a feasible point. Gives a, and D = multiplier / slack."""
    classes, reach = one_hot.shape[-2], c.clamp_max(1)
    a = reach / 2 * (one_hot - 1 / classes)
    slack = c * one_hot - a
    multiplier, shift = reach / slack, torch.zeros_like(a[..., :1, :])
    for _ in range(_MAX_ITERATIONS):
        gap = _mean(slack * multiplier)
        residual = a @ gram - one_hot + multiplier + shift
        extent = torch.maximum(a.abs().amax((-2, -1), keepdim=True), reach)
        unsolved = (gap > _GAP * extent) | (_mean(residual.abs()) > 1e-9 * extent.clamp_min(1))
        if not unsolved.any():
            break
        barrier = multiplier / slack
        newton = _Newton(gram, barrier)

        step, _ = newton.solve(multiplier - residual)
        change = barrier * step - multiplier
        length = _longest(slack, step, multiplier, change).clamp_max(1)
        centring = (_mean((slack - length * step) * (multiplier + length * change)) / gap) ** 3
        pull = multiplier - (centring * gap + step * change) / slack

        step, shift_change = newton.solve(pull - residual)
        change = barrier * step - pull
        length = (_TO_BOUNDARY * _longest(slack, step, multiplier, change)).clamp_max(1)
        moving = unsolved & _mean(length * (step + change)).isfinite()
        a, slack, multiplier, shift = (
            torch.where(moving, value + length * direction, value)
            for value, direction in ((a, step), (slack, -step), (multiplier, change), (shift, shift_change))
        )
    return a.contiguous(), (multiplier / slack).contiguous()


@_interior_point.register_fake
def _shapes(gram: Tensor, one_hot: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    return one_hot.new_empty(one_hot.shape), one_hot.new_empty(one_hot.shape)


def _over_tasks(info: Any, dims: tuple[int | None, ...], *tensors: Tensor) -> tuple[Any, tuple[int, int]]:
    stacked = (
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=True)
    )
    return _interior_point(*stacked), (0, 0)


_interior_point.register_vmap(_over_tasks)


def _longest(slack: Tensor, step: Tensor, multiplier: Tensor, change: Tensor) -> Tensor:
    """How far along the step the slacks and the multipliers stay positive."""
    return 1 / torch.maximum(step / slack, -change / multiplier).amax((-2, -1), keepdim=True).clamp_min(1e-3)


def _mean(values: Tensor) -> Tensor:
    return values.mean((-2, -1), keepdim=True)
