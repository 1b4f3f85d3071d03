"""A linear head trained by gradient descent."""

import torch
from torch import Tensor

from fewstep.errors import check_count, check_rate
from fewstep.heads.base import LinearHead
from fewstep.heads.fitted import LinearMap


class GradientSteps(LinearHead):
    """Gradient descent from zero weights, on the mean cross-entropy or on half the mean squared error.

    With `normalize`, every rate below 2 is stable.

    Args:
        steps: how many steps.
        lr: their learning rate.
        scale: where the learned factor on the logits starts.
        normalize: divide the features by the support set's root-mean-square norm.
    """

    regresses = True

    def __init__(self, steps: int = 100, lr: float = 1.5, *, scale: float = 1.0, normalize: bool = True) -> None:
        super().__init__(scale, normalize)
        check_count("steps", steps, minimum=0)
        check_rate("lr", lr)
        self.steps = int(steps)
        self.lr = float(lr)

    def _solve(self, features: Tensor, targets: Tensor, classifying: bool) -> LinearMap:
        # Each gradient is a sum of the support features, so only its coefficients need to be kept.
        gram, coefficients = features @ features.T, torch.zeros_like(targets)
        for _ in range(self.steps):
            outputs = gram @ coefficients
            error = (outputs.softmax(1) if classifying else outputs) - targets
            coefficients = coefficients.sub(error, alpha=self.lr / len(features))
        return LinearMap(features.T @ coefficients, targets.new_zeros(targets.shape[1]))
