"""A learned transformation after each layer."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from fewstep.rules.base import Preconditioner, check_matrix


class TNet(Preconditioner):
    """Each layer computes T(Wx + b), and only W and b adapt. T starts as the identity.

    A step on W moves the product TW along T Tᵀ times that product's gradient, so the model needs no new layers:

        P(g) = T Tᵀ g

    The model holds the products, so the outer optimiser moves TW and Tb where the paper's moves W and b. Vectors
    that are no layer's bias take plain steps.

    Reference: Lee and Choi 2018, "Gradient-Based Meta-Learning with Learned Layerwise Metric and Subspace".
    """

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        check_matrix(len(weight), len(weight))
        return {"t": torch.eye(len(weight)).to(weight)}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        t = learned["t"]
        return (self._kept(learned) @ t.T @ gradient.reshape(len(t), -1)).reshape(gradient.shape)

    def _kept(self, learned: Mapping[str, Tensor]) -> Tensor:
        """T, less the columns of units that do not adapt."""
        return learned["t"]

    def _attached(self, weights: Mapping[str, Tensor]) -> Self:
        own = super()._attached({name: weight for name, weight in weights.items() if weight.ndim >= 2})
        for name, index in list(own._index.items()):
            bias = "bias".join(name.rsplit("weight", 1))
            if bias in weights and weights[bias].shape == weights[name].shape[:1]:
                own._index[bias] = index  # a layer has one T
        return own
