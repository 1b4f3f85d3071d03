"""What GAP and Approximate GAP share: the gradient as a wide matrix, and a positive diagonal M."""

import abc
import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from fewstep.errors import FewstepError, check_count
from fewstep.preconditioners.base import Preconditioner

_IDENTITY = 0.5 * math.log(math.e**2 - 1)  # Sp of this is 1


class UnfoldedPreconditioner(Preconditioner):
    """Unfolds a gradient to G, r × n with r ≤ n, and learns M = diag(Sp(m)) with Sp(x) = ½·log(1 + e²ˣ)."""

    def __init__(self, *, mode: int = 1) -> None:
        super().__init__()
        check_count("The unfolding mode", mode)
        self.mode = mode

    @abc.abstractmethod
    def _scale(self, matrix: Tensor, diagonal: Tensor) -> Tensor:
        """P(G) for G (r, n) and M's diagonal (r,)."""

    def acts_on(self, weight: Tensor, in_output_layer: bool) -> bool:
        return not in_output_layer and sum(size > 1 for size in weight.shape) >= 2

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        if weight.ndim < self.mode:
            raise FewstepError(
                f"its shape {tuple(weight.shape)} has no mode {self.mode}. "
                "Choose a lower mode, or leave this weight out of the preconditioned patterns."
            )
        rows = weight.shape[self.mode - 1]
        return {"m": weight.new_full((min(rows, weight.numel() // rows),), _IDENTITY)}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        moved = gradient.movedim(self.mode - 1, 0)
        matrix = moved.reshape(len(moved), -1)
        diagonal = _positive(learned["m"])
        tall = matrix.shape[0] > matrix.shape[1]
        scaled = self._scale(matrix.T, diagonal).T if tall else self._scale(matrix, diagonal)
        return scaled.reshape(moved.shape).movedim(0, self.mode - 1)

    def diagonals(self) -> dict[str, Tensor]:
        """The diagonal of M, by the name of the model's weight."""
        return {name: _positive(learned["m"].detach()) for name, learned in self.learned().items()}


def _positive(m: Tensor) -> Tensor:
    return F.softplus(m, beta=2)
