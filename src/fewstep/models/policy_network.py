"""The network of a policy, and the running statistics that standardise its observations."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fewstep.models.actions import Continuous, Spaces
from fewstep.models.mlp import MLP


class ObservationStatistics(nn.Module):
    """Computes (x − mean)/√(variance + ε), like Gymnasium's NormalizeObservation. `include` updates them."""

    mean: Tensor
    variance: Tensor
    epsilon: Tensor
    count: Tensor  # of the observations so far

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("epsilon", torch.tensor(1e-8))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation()

    def deviation(self) -> Tensor:
        return (self.variance + self.epsilon).sqrt()

    def sums(self, observations: Tensor) -> Tensor:
        """Return the rows' count, sum and sum of squares about the mean, as (3, size) in float64."""
        centred = observations.double() - self.mean
        return torch.stack([torch.ones_like(centred).sum(0), centred.sum(0), centred.square().sum(0)])

    def include(self, sums: Tensor) -> None:
        """Update the statistics with the observations that gave `sums`."""
        added, first, second = sums
        total = self.count + added
        shift = first / total
        self.variance.copy_(((self.count * self.variance.double() + second) / total - shift.square()).clamp_min(0))
        self.mean.copy_(self.mean + shift)
        self.count.copy_(total[0])


class Actors(NamedTuple):
    """The policies of several tasks, to run side by side."""

    # Maps (tasks, rows, observations) to the last layer's values, optionally followed by log standard deviations.
    units: Callable[[Tensor], Tensor]
    spread: Tensor | float  # the standard deviation that scales the noise


class PolicyNetwork(MLP):
    """An MLP from observations to a distribution of actions. A Gaussian's `log_std` is learned, and starts at 0.

    For an environment under NormalizeObservation it holds the `statistics`, and takes raw observations.
    """

    def __init__(self, spaces: Spaces, width: int, depth: int) -> None:
        super().__init__(spaces.observations, spaces.actions.units, hidden=[width] * depth)
        self.spaces, self.width, self.depth = spaces, width, depth
        gaussian = isinstance(spaces.actions, Continuous)
        self.log_std = nn.Parameter(torch.zeros(spaces.actions.size)) if gaussian else None
        self.statistics = ObservationStatistics(spaces.observations) if spaces.normalized else None
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(self.normalized(x))
        return y if self.log_std is None else torch.cat([y, self.log_std.expand_as(y)], -1)

    def normalized(self, x: Tensor) -> Tensor:
        return x if self.statistics is None else self.statistics(x)

    def is_standard(self) -> bool:
        """Whether the network is unmodified, so that its sizes and tensors alone determine its outputs."""
        layers = [nn.Linear, nn.ReLU] * self.depth
        kinds: list[type] = [nn.Sequential, *layers, nn.Linear]
        if self.spaces.normalized:
            kinds.append(ObservationStatistics)
        modules = [module for _, module in self.named_modules(remove_duplicate=False)]
        return (
            (type(self).forward, type(self).normalized) == (PolicyNetwork.forward, PolicyNetwork.normalized)
            and [type(module) for module in modules[1:]] == kinds
            and all(name.startswith("statistics.") for name, _ in self.named_buffers())
            and not any(map(_is_altered, modules))
            and {name: weight.shape for name, weight in self.named_parameters()} == self._standard_shapes()
        )

    def _standard_shapes(self) -> dict[str, tuple[int, ...]]:
        sizes = [self.spaces.observations, *[self.width] * self.depth, self.spaces.actions.units]
        names = [*(f"body.{2 * layer}" for layer in range(self.depth)), "head"]
        shapes: dict[str, tuple[int, ...]] = (
            {"log_std": (sizes[-1],)} if isinstance(self.spaces.actions, Continuous) else {}
        )
        for name, inputs, outputs in zip(names, sizes, sizes[1:], strict=False):
            shapes |= {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
        return shapes

    def loss(self, outputs: Tensor, taken: Tensor) -> Tensor:
        """The default inner loss, `ratio_loss`. A checkpoint that was trained with `log_loss` keeps that."""
        return self.ratio_loss(outputs, taken)

    def log_loss(self, outputs: Tensor, taken: Tensor) -> Tensor:
        """The papers' −mean(A·log π(a)). Each row of `taken` is as for `ratio_loss`."""
        return -(taken[:, -1] * self.spaces.actions.log_probability(outputs, taken[:, :-2])).mean()

    def ratio_loss(self, outputs: Tensor, taken: Tensor) -> Tensor:
        """The loss −mean(A·π(a)/π₀(a)). A row of `taken` is an action a, log π₀(a) when drawn, and its advantage A.

        At π = π₀ its gradient is that of `log_loss`. Its meta-gradient also knows that another policy would have drawn
        other actions.

        Reference: Rothfuss et al. 2019, "ProMP: Proximal Meta-Policy Search".
        """
        ratio = (self.spaces.actions.log_probability(outputs, taken[:, :-2]) - taken[:, -2]).exp()
        return -(taken[:, -1] * ratio).mean()

    def for_each(self, weights: Sequence[Mapping[str, Tensor]]) -> Actors:
        """Batch the network over each task's weights, without gradients. It must be standard."""

        def stacked(name: str) -> Tensor:
            return torch.stack([own[name].detach() for own in weights])

        names = [name for name, layer in self.named_modules() if isinstance(layer, nn.Linear)]
        hidden = [(stacked(f"{name}.weight").mT.contiguous(), stacked(f"{name}.bias")[:, None]) for name in names[:-1]]
        last = stacked("head.bias")[..., None], stacked("head.weight")

        def units(x: Tensor) -> Tensor:
            x = self.normalized(x)
            for weight, bias in hidden:
                x = torch.baddbmm(bias, x, weight).relu_()
            return torch.baddbmm(*last, x.mT).mT.contiguous()  # a product with few columns is slow

        return Actors(units, 1.0 if self.log_std is None else stacked("log_std").exp()[:, None])


def _is_altered(module: nn.Module) -> bool:
    """Whether a module has a hook, local or global, or a method that was replaced on the instance."""
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooked = any(getattr(module, kind) or getattr(nn.modules.module, f"_global{kind}") for kind in hooks)
    return hooked or any(callable(getattr(type(module), name, None)) for name in vars(module))
