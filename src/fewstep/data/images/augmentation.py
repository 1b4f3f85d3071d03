"""Random crops, views and colour jitter, applied to a whole batch with a separate draw for each image."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fewstep.devices import upload

_LUMA = (0.299, 0.587, 0.114)


def crop(images: Tensor, padding: int, random: np.random.Generator, mode: str = "constant") -> Tensor:
    """Pad (batch, channels, height, width), by default with zeros, and crop to the original size at random."""
    count, _, height, width = images.shape
    windows = F.pad(images, [padding] * 4, mode).unfold(2, height, 1).unfold(3, width, 1)
    down, across = upload(torch.from_numpy(random.integers(0, 2 * padding + 1, (2, count))), images.device)
    return windows[torch.arange(count, device=images.device), :, down, across]


def jitter(images: Tensor, strength: float, random: np.random.Generator) -> Tensor:
    """Scale brightness, contrast and saturation, in that order, by factors within `strength` of 1."""
    factors = random.uniform(max(0, 1 - strength), 1 + strength, (3, len(images), 1, 1, 1))
    brightness, contrast, saturation = upload(torch.from_numpy(factors).to(images.dtype), images.device)
    images = (images * brightness).clamp_(0, 1)
    images.lerp_(_grey(images.mean((2, 3), keepdim=True)), 1 - contrast).clamp_(0, 1)
    return images if images.shape[1] == 1 else images.lerp_(_grey(images), 1 - saturation).clamp_(0, 1)


def random_views(images: Tensor, random: np.random.Generator, strength: float = 1.0) -> Tensor:
    """Zoom, turn, shift and relight square images, and blur about half of them. `strength` scales each change.

    Nothing is mirrored or changes its hue, since that could change the class of a sign, a letter or a bird.
    """
    count, side = len(images), images.shape[-1]

    def uniform(low: float, high: float) -> Tensor:
        return upload(torch.from_numpy(strength * random.uniform(low, high, count)).to(images.dtype), images.device)

    span, angle, across, down = 1 + uniform(-0.45, 0.2), uniform(-0.2, 0.2), uniform(-0.2, 0.2), uniform(-0.2, 0.2)
    cos, sin = span * angle.cos(), span * angle.sin()
    matrices = torch.stack([cos, -sin, across, sin, cos, down], 1).view(count, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    contrast, brightness = (1 + uniform(-0.6, 0.6).view(count, 1, 1, 1) for _ in range(2))
    images = (torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast) * brightness).clamp_(0, 1)
    for row in np.flatnonzero(random.random(count) < 0.5):
        coarse = shrink(images[row, None], max(1, int(side / (1 + strength * random.uniform(0, 3)))))
        images[row] = F.interpolate(coarse, side, mode="bilinear")[0]
    return images


def shrink(images: Tensor, side: int) -> Tensor:
    return F.interpolate(images, side, mode="area")


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])
