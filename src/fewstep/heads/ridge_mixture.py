"""Several small ridge regressions, weighted by how well each explains the support set."""

import math

import torch
from torch import Tensor, nn

from fewstep.devices import cast_like
from fewstep.errors import FewstepError, check_count, check_positive
from fewstep.heads.base import LinearHead
from fewstep.heads.fitted import LinearMap

_FLOOR = 1e-12  # of the misfit, which is 0 for targets of 0


class RidgeMixture(LinearHead):
    """Each expert k sees its own learned projection Φ = X Aₖ of the features, and fits ridge regression there.

        wₖ = (ΦᵀΦ + λI)⁻¹ ΦᵀY        eₖ = ‖Y − Φwₖ‖² + λ‖wₖ‖²        πₖ ∝ eₖ^−a · det(ΦᵀΦ + λI)^−b

    The prediction is Σ πₖ Q Aₖ wₖ. π has the form of an expert's marginal likelihood under noise of unknown size, with
    learned exponents. Ridge alone is linear in the targets. This is not, so it can tell kinds of task apart.

    Args:
        features: how many the model gives.
        experts: how many projections.
        rank: the width of each.
        penalty: where the learned λ starts.
        scale: where the learned factor on the logits starts.
    """

    regresses = True
    pays_to_compile = True

    def __init__(
        self, features: int, experts: int = 16, rank: int = 3, penalty: float = 0.1, *, scale: float = 10.0
    ) -> None:
        super().__init__(scale, normalize=False)
        for name, count in (("features", features), ("experts", experts), ("rank", rank)):
            check_count(name, count)
        check_positive("penalty", penalty)
        self.projections = nn.Parameter(torch.randn(experts, features, rank) / features**0.5)
        self.log_penalty = nn.Parameter(torch.tensor(math.log(penalty)))
        self.log_exponents = nn.Parameter(torch.tensor([1.0, 0.5]).log())

    def _solve(self, features: Tensor, targets: Tensor, classifying: bool) -> LinearMap:
        projections, penalty = cast_like(self.projections, features), cast_like(self.log_penalty.exp(), features)
        if features.shape[1] != projections.shape[1]:
            raise FewstepError(f"The head was made for {projections.shape[1]} features, not {features.shape[1]}.")
        own = features @ projections  # (experts, examples, rank)
        gram = own.mT @ own + penalty * torch.eye(own.shape[2], dtype=own.dtype, device=own.device)
        weights = torch.linalg.solve_ex(gram, own.mT @ targets).result
        misfit = (targets - own @ weights).square().sum((1, 2)) + penalty * weights.square().sum((1, 2))
        a, b = cast_like(self.log_exponents.exp(), features)
        log_determinant = 2 * torch.linalg.cholesky_ex(gram).L.diagonal(dim1=1, dim2=2).log().sum(1)
        shares = (-a * (misfit + _FLOOR).log() - b * log_determinant).softmax(0)
        return LinearMap((projections @ (shares[:, None, None] * weights)).sum(0), targets.new_zeros(targets.shape[1]))
