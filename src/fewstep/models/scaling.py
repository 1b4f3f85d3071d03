"""Rescaling images, which always come from 0 to 1, to the range that a backbone was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Scaling:
    """A forward pre-hook that computes (x − mean) / std, with one value for all channels or one for each.

    The values are plain numbers, so the hook adds nothing to the model's state and works on any device.
    """

    mean: Sequence[float]
    std: Sequence[float]

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if len(self.mean) != len(self.std) or len(self.std) not in (1, 3) or not min(self.std) > 0:
            raise ValueError("a mean and a positive deviation are needed, for all channels or for each")

    def __call__(self, model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        if len(self.mean) == 1:
            return (x - self.mean[0]) / self.std[0]
        channels = zip(x.unbind(-3), self.mean, self.std, strict=True)
        return torch.stack([(channel - mean) / std for channel, mean, std in channels], -3)


SIGNED = Scaling([0.5], [0.5])  # from −1 to 1
IMAGENET = Scaling([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
