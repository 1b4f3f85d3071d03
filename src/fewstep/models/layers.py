"""Parts that the backbones share."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def output_layer(features: int, outputs: int | None) -> nn.Module:
    """Return a linear layer, or the identity if the model is to give its features."""
    return nn.Identity() if outputs is None else nn.Linear(features, outputs)


def conv_block(inputs: int, width: int, **after: nn.Module) -> nn.Sequential:
    """Return a 3×3 convolution, BatchNorm and max-pool, followed by the modules in `after`."""
    # This equals the usual block, but is cheaper: BatchNorm cancels a bias, and ReLU commutes with max-pool.
    conv = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(width), pool=nn.MaxPool2d(2), **after))


def channels_last(images: Tensor) -> Tensor:
    """Convert to the layout in which pooling and BatchNorm are fastest, in a way that `vmap` supports."""
    return images.movedim(-3, -1).clone(memory_format=torch.contiguous_format).movedim(-1, -3)


class DropBlock(nn.Module):
    """Dropout of whole squares of a feature map, about `rate` of it (Ghiasi et al. 2018)."""

    def __init__(self, rate: float, size: int) -> None:
        super().__init__()
        self.rate = rate
        self.size = size

    def extra_repr(self) -> str:
        return f"rate={self.rate}, size={self.size}"

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return x
        batch, channels, height, width = x.shape
        size = min(self.size, height, width)
        positions = (height - size + 1, width - size + 1)  # where a square's corner can be
        chance = self.rate * height * width / (size**2 * positions[0] * positions[1])
        corners = (torch.rand(batch, channels, *positions, device=x.device) < chance).to(x.dtype)
        kept = 1 - F.max_pool2d(F.pad(corners, [size - 1] * 4), size, stride=1)
        return x * kept / kept.mean().clamp_min(1 / kept.numel())
