"""Sparse-MAML, which learns which numbers adapt."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep.rules.base import Preconditioner


class SparseMAML(Preconditioner):
    """Mask the gradient elementwise. The meta-gradient passes straight through to m, so a closed entry can reopen.

        P(g) = [m > 0] ⊙ g        or        P(g) = ReLU(m) ⊙ g

    The paper trains at first order, and starts with a random half of the mask open. Here all of it starts open.
    It acts on all adapted weights.

    Args:
        rates: the second form, in which an open entry also learns its rate.

    Reference: von Oswald et al. 2021, "Learning Where to Learn: Gradient Sparsity in Meta and Continual Learning".
    """

    def __init__(self, *, rates: bool = False) -> None:
        super().__init__()
        self.rates = bool(rates)

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        return {"m": torch.full_like(weight, 1.0 if self.rates else 0.1)}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        m, value = learned["m"], learned["m"].detach()
        mask = value.relu() if self.rates else (value > 0).to(m.dtype)
        return (mask + (m - value)) * gradient
