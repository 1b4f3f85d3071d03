"""Continuous and discrete action spaces, each with the distribution that a policy's outputs describe."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MASKED = -1e9  # the logit of a choice that does not exist


@dataclass(frozen=True)
class Continuous:
    """Actions drawn from independent Gaussians. The outputs are their means, then their log standard deviations."""

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def units(self) -> int:
        """The size of the network's last layer."""
        return len(self.low)

    def noise(self, generator: np.random.Generator, *shape: int) -> NDArray[np.float32]:
        return generator.standard_normal((*shape, self.size), np.float32)

    def chosen(self, units: Tensor, noise: Tensor | None) -> Tensor:
        """Return the sampled action, given noise that is already scaled, or the most likely action without noise."""
        return units if noise is None else units + noise

    def allowed(self, actions: Tensor) -> Tensor:
        """Clip actions to the bounds, for the environment."""
        return actions.clamp(actions.new_tensor(self.low), actions.new_tensor(self.high))

    def log_probability(self, outputs: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = outputs.chunk(2, -1)
        return -(((actions - mean) / log_std.exp()).square() / 2 + log_std + math.log(2 * math.pi) / 2).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (old_mean, old_log_std), (mean, log_std) = old.chunk(2, -1), new.chunk(2, -1)
        log_ratio = old_log_std - log_std
        return ((((old_mean - mean) / log_std.exp()).square() + (2 * log_ratio).expm1()) / 2 - log_ratio).sum(-1)


@dataclass(frozen=True)
class Discrete:
    """Independent choices, each among `counts` integers starting at `first`. The outputs are logits."""

    shape: tuple[int, ...]
    first: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.counts)

    @property
    def units(self) -> int:
        return self.size * max(self.counts)

    def noise(self, generator: np.random.Generator, *shape: int) -> NDArray[np.float32]:
        return generator.gumbel(size=(*shape, self.size, max(self.counts))).astype(np.float32)

    def chosen(self, units: Tensor, noise: Tensor | None) -> Tensor:
        logits = self._logits(units)
        return (logits if noise is None else logits + noise).argmax(-1).to(units.dtype)

    def allowed(self, actions: Tensor) -> Tensor:
        return actions.long() + torch.tensor(self.first, device=actions.device)

    def log_probability(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return self._logits(outputs).log_softmax(-1).gather(-1, actions.long()[..., None]).sum((-2, -1))

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        old, new = self._logits(old).log_softmax(-1), self._logits(new).log_softmax(-1)
        return (old.exp() * (old - new)).sum((-2, -1))

    def _logits(self, outputs: Tensor) -> Tensor:
        """Reshape the outputs to (..., size, largest count), masking the choices that do not exist."""
        missing = torch.arange(max(self.counts)) >= torch.tensor(self.counts)[:, None]
        return outputs.unflatten(-1, missing.shape).masked_fill(missing.to(outputs.device), _MASKED)


Actions = Continuous | Discrete


@dataclass(frozen=True)
class Spaces:
    """The size of a policy's observations, and its action space."""

    observations: int
    actions: Actions
    normalized: bool = False  # the policy standardises its observations by the running statistics of training

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Spaces":
        actions = {name: tuple(values) for name, values in record["actions"].items()}
        kind = Discrete(**actions) if "counts" in actions else Continuous(**actions)
        return cls(record["observations"], kind, record.get("normalized", False))

    def __str__(self) -> str:
        actions = self.actions
        what = (
            f"choices among {list(actions.counts[:8])} from {list(actions.first[:8])}"
            if isinstance(actions, Discrete)
            else f"{actions.size} action(s) from {min(actions.low):g} to {max(actions.high):g}"
        )
        return (
            f"{self.observations} observation(s){' under NormalizeObservation' if self.normalized else ''} and {what}"
        )
