"""The base class of GAP and Approximate GAP, which scale the gradient as a wide matrix."""

import abc
from collections.abc import Mapping

from torch import Tensor

from fewstep.errors import FewstepError, check_count
from fewstep.rules.base import SOFTPLUS_ONE, Preconditioner, is_hidden_matrix, softplus


class UnfoldedPreconditioner(Preconditioner):
    """Unfolds a gradient to G, r × n with r ≤ n, and learns M = diag(Sp(m)) with Sp(x) = ½·log(1 + e²ˣ)."""

    def __init__(self, *, mode: int = 1) -> None:
        super().__init__()
        check_count("The unfolding mode", mode)
        self.mode = mode

    @abc.abstractmethod
    def _scale(self, matrix: Tensor, diagonal: Tensor) -> Tensor:
        """Return P(G), given G (r, n) and M's diagonal (r,)."""

    def acts_on(self, weight: Tensor, in_output_layer: bool) -> bool:
        return is_hidden_matrix(weight, in_output_layer)

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        if weight.ndim < self.mode:
            raise FewstepError(
                f"its shape {tuple(weight.shape)} has no mode {self.mode}. "
                "Choose a lower mode, or leave this weight out of the preconditioned patterns."
            )
        rows = weight.shape[self.mode - 1]
        return {"m": weight.new_full((min(rows, weight.numel() // rows),), SOFTPLUS_ONE)}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        moved, matrix = gradient.movedim(self.mode - 1, 0), self.unfolded(gradient)
        scaled = self._scale(matrix, softplus(learned["m"]))
        return (scaled if len(matrix) == len(moved) else scaled.T).reshape(moved.shape).movedim(0, self.mode - 1)

    def unfolded(self, gradient: Tensor) -> Tensor:
        """Return the matrix G."""
        matrix = gradient.movedim(self.mode - 1, 0).reshape(gradient.shape[self.mode - 1], -1)
        return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix

    def diagonals(self) -> dict[str, Tensor]:
        """Return the diagonal of M, by the name of the model's weight."""
        return {name: softplus(learned["m"].detach()) for name, learned in self.learned().items()}
