"""Random crops and colour jitter, applied to a whole batch with a separate draw for each image."""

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
    images = torch.lerp(_grey(images).mean((2, 3), keepdim=True), images, contrast).clamp_(0, 1)
    return torch.lerp(_grey(images), images, saturation).clamp_(0, 1)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    luma = upload(torch.tensor(_LUMA, dtype=images.dtype), images.device)
    return (images * luma.view(3, 1, 1)).sum(1, keepdim=True)
