"""Other spellings of convolution and max-pool, equal in value, whose second derivatives compile to faster CPU code."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

_SMALL_PATCH = 32


class FasterForms(TorchFunctionMode):
    """While active, batches of images on the CPU go through the forms below wherever those apply."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        form = _conv2d if func is F.conv2d else _max_pool2d if func is F.max_pool2d else None
        if form is not None and args and args[0].ndim == 4 and args[0].is_cpu:
            result = form(*args, **(kwargs or {}))
            if result is not None:
                return result
        return func(*args, **(kwargs or {}))


def _conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """A first layer, with its few input channels, is one matrix product over the image's patches."""
    if x.requires_grad or weight[0].numel() > _SMALL_PATCH or groups != 1:
        return None
    if isinstance(padding, str) or _two(dilation) != (1, 1):
        return None
    (above, beside), (down, across) = _two(padding), _two(stride)
    padded = F.pad(x, (beside, beside, above, above))
    patches = padded.unfold(2, weight.shape[2], down).unfold(3, weight.shape[3], across)
    return F.linear(patches.permute(0, 2, 3, 1, 4, 5).flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)


def _max_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """A 2×2 pool is a sum under a constant mask, so its derivatives need no scatter or gather."""
    shape = (_two(kernel_size), _two(stride or kernel_size), _two(padding), _two(dilation))
    if shape != ((2, 2), (2, 2), (0, 0), (1, 1)) or ceil_mode or return_indices:
        return None
    batch, channels, height, width = x.shape
    cropped = x[:, :, : height // 2 * 2, : width // 2 * 2]
    windows = cropped.permute(0, 2, 3, 1).reshape(batch, height // 2, 2, width // 2, 2, channels)
    corners = [windows.detach()[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]
    largest = torch.maximum(torch.maximum(corners[0], corners[1]), torch.maximum(corners[2], corners[3]))
    winner = torch.full_like(largest, 3)
    for place in (2, 1, 0):  # of equal values the first wins, and so does a NaN, as in PyTorch
        winner = torch.where((corners[place] == largest) | corners[place].isnan(), place, winner)
    places = torch.arange(4, dtype=x.dtype).view(2, 1, 2, 1)
    return torch.where(winner[:, :, None, :, None] == places, windows, 0).sum((2, 4)).permute(0, 3, 1, 2)


def _two(value: Any) -> tuple[int, ...]:
    return (_pair(value) * 2)[:2]
