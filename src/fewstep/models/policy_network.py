"""The network of a policy."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fewstep.models.actions import Continuous, Spaces
from fewstep.models.mlp import MLP


class Actors(NamedTuple):
    """A policy for each task."""

    units: Callable[[Tensor], Tensor]  # (tasks, rows, observations) → the last layer's values
    spread: Tensor | float  # what multiplies the noise


class PolicyNetwork(MLP):
    """An MLP from observations to a distribution of actions. A Gaussian's `log_std` is learned, and starts at 0."""

    def __init__(self, spaces: Spaces, width: int, depth: int) -> None:
        super().__init__(spaces.observations, spaces.actions.units, hidden=[width] * depth)
        self.spaces, self.width, self.depth = spaces, width, depth
        gaussian = isinstance(spaces.actions, Continuous)
        self.log_std = nn.Parameter(torch.zeros(spaces.actions.size)) if gaussian else None
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y if self.log_std is None else torch.cat([y, self.log_std.expand_as(y)], -1)

    def loss(self, outputs: Tensor, taken: Tensor) -> Tensor:
        """The default inner loss, which is `ratio_loss`. A checkpoint that was trained with `log_loss` keeps that."""
        return self.ratio_loss(outputs, taken)

    def log_loss(self, outputs: Tensor, taken: Tensor) -> Tensor:
        """The papers' −mean(A·log π(a)). Each row of `taken` is as for `ratio_loss`."""
        return -(taken[:, -1] * self.spaces.actions.log_probability(outputs, taken[:, :-2])).mean()

    def ratio_loss(self, outputs: Tensor, taken: Tensor) -> Tensor:
        """−mean(A·π(a)/π₀(a)). Each row of `taken` is an action a, log π₀(a) when it was drawn, and its advantage A.

        At π = π₀ its gradient is that of `log_loss`. Its meta-gradient also knows that another policy would have drawn
        other actions.

        Reference: Rothfuss et al. 2019, "ProMP: Proximal Meta-Policy Search".
        """
        ratio = (self.spaces.actions.log_probability(outputs, taken[:, :-2]) - taken[:, -2]).exp()
        return -(taken[:, -1] * ratio).mean()

    def for_each(self, weights: Sequence[Mapping[str, Tensor]]) -> Actors:
        """Under each task's own weights, and without a graph."""

        def stacked(name: str) -> Tensor:
            return torch.stack([own[name].detach() for own in weights])

        names = [name for name, layer in self.named_modules() if isinstance(layer, nn.Linear)]
        hidden = [(stacked(f"{name}.weight").mT.contiguous(), stacked(f"{name}.bias")[:, None]) for name in names[:-1]]
        last = stacked("head.bias")[..., None], stacked("head.weight")

        def units(x: Tensor) -> Tensor:
            for weight, bias in hidden:
                x = torch.baddbmm(bias, x, weight).relu_()
            return torch.baddbmm(*last, x.mT).mT.contiguous()  # a product with few columns is slow

        return Actors(units, 1.0 if self.log_std is None else stacked("log_std").exp()[:, None])
