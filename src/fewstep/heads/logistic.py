"""Logistic regression with an intercept, in which every class counts equally whatever its size."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fewstep.heads.balanced import example_weights
from fewstep.heads.fitted import LinearMap

_NEWTON_STEPS, _CONJUGATE_STEPS = 50, 30
_TOLERANCE = 1e-8  # on the loss's expected decrease, per example
_INTERCEPT_PENALTY = 1e-4  # keeps the intercept finite where a label is always present, or never


@torch.no_grad()
def logistic(penalty: float, x: Tensor, y: Tensor) -> LinearMap:
    """Minimise the summed log loss plus ½ `penalty` ‖W‖², for features that are centred and have a mean square of 1.

    `y` is class indices, or booleans (examples, labels) for a separate yes or no to each label.
    """
    wide, several = x.double(), y.ndim == 2
    weights = torch.ones(len(y)).double() if several else example_weights(y).double()
    centre = weights @ wide / len(x)
    size = float((wide - centre).square().sum(1).mean().sqrt()) or 1.0
    wide = (wide - centre) / size
    # Along the principal axes, the problem has no more dimensions than examples, and is nearly diagonal.
    if len(x) < x.shape[1]:
        variances, left = torch.linalg.eigh(wide @ wide.T)
        axes = wide.T @ left[:, variances > 1e-10] / variances[variances > 1e-10].sqrt()
    else:
        axes = torch.linalg.eigh(wide.T @ wide)[1]
    penalties = torch.tensor([*[penalty] * axes.shape[1], _INTERCEPT_PENALTY], dtype=torch.float64)
    design, targets = F.pad(wide @ axes, (0, 1), value=1.0), (y if several else F.one_hot(y)).double()
    solution = minimise_log_loss(design, targets, weights, penalties, several)
    weight = axes @ solution[:-1] / size
    return LinearMap(weight.to(x), (solution[-1] - centre @ weight).to(x))


def minimise_log_loss(design: Tensor, targets: Tensor, weights: Tensor, penalties: Tensor, separate: bool) -> Tensor:
    """Find the coefficients (columns, outputs) by Newton's method. `separate` outputs have a sigmoid each."""
    weights, penalties, narrow = weights[:, None], penalties[:, None], design.float()

    def loss(coefficients: Tensor) -> float:
        logits = design @ coefficients
        normalizers = F.softplus(logits).sum(1) if separate else logits.logsumexp(1)
        each = normalizers - (targets * logits).sum(1)
        return float(weights[:, 0] @ each + (penalties * coefficients.square()).sum() / 2)

    def newton_step(coefficients: Tensor) -> tuple[Tensor, float]:
        logits = design @ coefficients
        p = logits.sigmoid() if separate else logits.softmax(1)
        gradient = design.T @ (weights * (p - targets)) + penalties * coefficients

        rough, weighted = p.float(), (weights * p).float()  # the step need not be exact, so float32 will do

        def hessian_times(direction: Tensor) -> Tensor:
            moved = narrow @ direction.float()
            curved = weighted * (moved - (rough * moved if separate else (rough * moved).sum(1, keepdim=True)))
            return (narrow.T @ curved).double() + penalties * direction

        diagonal = (narrow.square().T @ (weighted * (1 - rough))).double() + penalties
        step = _conjugate_gradients(hessian_times, gradient, diagonal)
        return step, float((step * gradient).sum())

    solution = design.new_zeros(design.shape[1], targets.shape[1])
    current = loss(solution)
    for _ in range(_NEWTON_STEPS):
        step, decrease = newton_step(solution)
        if not decrease > _TOLERANCE * len(design):
            return solution - step
        lower = loss(solution - step)
        # Far from the minimum a step overshoots, and one that merely lowers the loss can leave a class no curvature.
        while (halved := loss(solution - step / 2)) < lower or (lower > current and step.abs().max() > 1e-12):
            step, lower = step / 2, halved
        solution, current = solution - step, lower
    return solution


def _conjugate_gradients(times: Callable[[Tensor], Tensor], right: Tensor, diagonal: Tensor) -> Tensor:
    """Solve until the residual is a tenth of `right`, which is enough for a Newton step."""
    solution, residual, direction = torch.zeros_like(right), right, right / diagonal
    first = size = float((residual * direction).sum())
    for _ in range(_CONJUGATE_STEPS):
        if size <= 0.01 * first:
            break
        product = times(direction)
        rate = size / float((direction * product).sum())
        solution, residual = solution + rate * direction, residual - rate * product
        previous, size = size, float((residual.square() / diagonal).sum())
        direction = residual / diagonal + size / previous * direction
    return solution
