"""Meta-SGD, which learns a rate for every number in the model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep.rules.base import SOFTPLUS_ONE, Preconditioner, softplus


class MetaSGD(Preconditioner):
    """Scale the gradient elementwise by learned numbers, which start at 1.

        P(g) = s ⊙ g        or        P(g) = Sp(s) ⊙ g

    It acts on all adapted weights. The paper learns the rates α·s themselves, so its outer rate β is
    `preconditioner_lr` = β/α here.

    Args:
        positive: keep the scales positive, so that P is positive definite. This is an ablation in GAP's paper.

    Reference: Li et al. 2017, "Meta-SGD: Learning to Learn Quickly for Few-Shot Learning".
    """

    def __init__(self, *, positive: bool = False) -> None:
        super().__init__()
        self.positive = bool(positive)

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        return {"scale": torch.full_like(weight, SOFTPLUS_ONE if self.positive else 1.0)}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        return (softplus(learned["scale"]) if self.positive else learned["scale"]) * gradient
