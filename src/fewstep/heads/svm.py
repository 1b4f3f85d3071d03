"""The head of MetaOptNet."""

import torch
from torch import Tensor

from fewstep.errors import FewstepError, check_positive, check_rate
from fewstep.heads.base import LinearHead
from fewstep.heads.fitted import LinearMap
from fewstep.heads.svm_dual import solve_dual

MAX_ENTRIES = 2 * 10**8  # of the solver's matrices, classes × examples²: 1.6 GB each


class SVM(LinearHead):
    """The multi-class support vector machine of Crammer and Singer, without intercepts.

        logits = scale · Q Xᵀ a        a minimises ½·tr(aᵀ(X Xᵀ + δI)a) − ⟨Y, a⟩, with a ≤ C·Y and rows that sum to 0

    The number of classes times the square of the number of support examples may be at most 200 million.

    Args:
        c: the cost C of a margin violation.
        delta: δ. MetaOptNet's code has 1, and 0 is the textbook machine.
        scale: where the learned factor on the logits starts.
        normalize: divide the features by the support set's root-mean-square norm.

    Reference: Lee et al. 2019, "Meta-Learning with Differentiable Convex Optimization".
    """

    def __init__(self, c: float = 0.1, delta: float = 1.0, *, scale: float = 5.0, normalize: bool = False) -> None:
        super().__init__(scale, normalize)
        check_positive("c", c)
        check_rate("delta", delta)
        self.c = float(c)
        self.delta = float(delta)

    def _solve(self, features: Tensor, targets: Tensor, classifying: bool) -> LinearMap:
        examples, classes = targets.shape
        if classes * examples**2 > MAX_ENTRIES:
            raise FewstepError(
                f"{examples:,} support examples of {classes:,} classes are too many for the SVM head: "
                f"classes × examples² may be {MAX_ENTRIES:,}. Use the ridge head."
            )
        identity = torch.eye(examples, dtype=features.dtype, device=features.device)
        dual = solve_dual(features @ features.T + self.delta * identity, targets, self.c)
        return LinearMap(features.T @ dual, targets.new_zeros(classes))
