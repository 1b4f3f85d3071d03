"""The head of R2-D2."""

import math

import torch
from torch import Tensor, nn

from fewstep.devices import cast_like
from fewstep.errors import check_positive
from fewstep.heads.base import LinearHead
from fewstep.heads.fitted import LinearMap

_JITTER = 1e-13  # of the Gram matrix's trace: keeps it invertible where λ is lost in rounding


class Ridge(LinearHead):
    """Ridge regression on one-hot labels, or on real-valued targets.

        Q Xᵀ (X Xᵀ + λI)⁻¹ Y

    Args:
        penalty: where the learned λ starts.
        scale: where the learned factor on the logits starts.
        normalize: divide the features by the support set's root-mean-square norm.

    Examples:
        >>> x = torch.tensor([[1.0], [2.0]])
        >>> Ridge(penalty=1.0)(x, 6 * x, torch.tensor([[1.0]])).round().item()
        5.0

    Reference: Bertinetto et al. 2019, "Meta-learning with differentiable closed-form solvers".
    """

    regresses = True

    def __init__(self, penalty: float = 1.0, *, scale: float = 10.0, normalize: bool = False) -> None:
        super().__init__(scale, normalize)
        check_positive("penalty", penalty)
        self.log_penalty = nn.Parameter(torch.tensor(math.log(penalty)))

    def _solve(self, features: Tensor, targets: Tensor, classifying: bool) -> LinearMap:
        if len(features) <= features.shape[1]:
            weight = features.T @ self._inverse_times(features @ features.T, targets)
        else:  # the same value, from the smaller matrix
            weight = self._inverse_times(features.T @ features, features.T @ targets)
        return LinearMap(weight, targets.new_zeros(targets.shape[1]))

    def _inverse_times(self, gram: Tensor, right: Tensor) -> Tensor:
        penalty = cast_like(self.log_penalty.exp(), gram) + _JITTER * gram.detach().diagonal().sum()
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        return torch.linalg.solve_ex(gram + penalty * identity, right).result
