"""Meta-Curvature, which learns a matrix for each mode of the gradient."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep.rules.base import Preconditioner, check_matrix


class MetaCurvature(Preconditioner):
    """Treat the gradient as outputs × inputs × filter taps, and multiply along each by a learned square matrix.

        P(g) = g ×₁ M_o ×₂ M_i ×₃ M_f

    All start as the identity. A dense layer has no M_f, and a vector has an elementwise scale. It acts on all
    adapted weights.

    Args:
        outputs: learn M_o too, which is MC2. Without it this is MC1, which was not checked against the
            authors' code.

    Reference: Park and Oliva 2019, "Meta-Curvature".
    """

    def __init__(self, *, outputs: bool = True) -> None:
        super().__init__()
        self.outputs = bool(outputs)

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        if weight.ndim < 2:
            return {"scale": torch.ones_like(weight)}
        sizes = {"outputs": len(weight)} if self.outputs else {}
        sizes |= {"inputs": weight.shape[1]} | ({"taps": weight[0, 0].numel()} if weight.ndim > 2 else {})
        check_matrix(max(sizes.values()), max(sizes.values()))
        return {mode: torch.eye(size).to(weight) for mode, size in sizes.items()}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        if gradient.ndim < 2:
            return learned["scale"] * gradient
        cube = gradient.reshape(*gradient.shape[:2], -1)
        for dimension, mode in enumerate(("outputs", "inputs", "taps")):
            if mode in learned:
                cube = (cube.movedim(dimension, -1) @ learned[mode].T).movedim(-1, dimension)
        return cube.reshape(gradient.shape)
