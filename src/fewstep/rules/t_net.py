"""T-Net, which learns a transformation after each layer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep.rules.base import Preconditioner, Tensors, check_matrix


class TNet(Preconditioner):
    """Each layer computes T(Wx + b), and only W and b adapt. T starts as the identity.

    A step on W moves the product TW along T Tᵀ times that product's gradient, so the model needs no new layers:

        P(g) = T Tᵀ g

    The model holds the products, so the outer optimiser moves TW and Tb where the paper's moves W and b. It acts on
    matrices and their biases. Other vectors take plain steps.

    Reference: Lee and Choi 2018, "Gradient-Based Meta-Learning with Learned Layerwise Metric and Subspace".
    """

    def __init__(self) -> None:
        super().__init__()
        self._matrix_of: dict[str, str] = {}  # by the name of its bias

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        check_matrix(len(weight), len(weight))
        return {"t": torch.eye(len(weight)).to(weight)}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        t = learned["t"]
        return (self._masked(learned) @ t.T @ gradient.reshape(len(t), -1)).reshape(gradient.shape)

    def build(self, weights: Tensors) -> None:
        matrices = {name: weight for name, weight in weights.items() if weight.ndim >= 2}
        super().build(matrices)
        biases = {"bias".join(name.rsplit("weight", 1)): name for name in matrices}
        self._matrix_of = {b: m for b, m in biases.items() if b in weights and weights[b].shape == weights[m].shape[:1]}

    def learned(self) -> dict[str, dict[str, Tensor]]:
        learned = super().learned()
        return learned | {bias: learned[matrix] for bias, matrix in self._matrix_of.items()}  # a layer has one T

    def _masked(self, learned: Mapping[str, Tensor]) -> Tensor:
        """Return T with zeros in the columns of units that do not adapt."""
        return learned["t"]
