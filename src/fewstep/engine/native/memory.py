"""Activations in the kernels' layout. Large ones reuse memory, since faulting it in again outlasts a kernel."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LARGE_BYTES = 2**20
_ALIGNMENT = 64

_free: defaultdict[int, list[Any]] = defaultdict(list)  # by size, a power of two. Pages never written cost nothing


def pixels(images: Tensor) -> Tensor:
    """Return the images in channels-last layout."""
    return images.contiguous(memory_format=torch.channels_last)


def new_images(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate an uninitialised channels-last tensor."""
    dtype, (_, channels, height, width) = dtype or like.dtype, shape
    if type(like) is not Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)
    return new_tensor(shape, (channels * height * width, 1, channels * width, channels), dtype)


def new_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate an uninitialised tensor, whose strides leave no gaps."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    capacity = 1 << (size - 1).bit_length()
    free = _free[capacity]
    try:
        block = free.pop()
    except IndexError:
        block = np.empty(capacity + _ALIGNMENT, np.uint8)
    used = block[-block.ctypes.data % _ALIGNMENT :][:size]
    weakref.finalize(used, free.append, block)
    return torch.empty(0, dtype=dtype, device="cpu").set_(torch.from_numpy(used).untyped_storage(), 0, shape, strides)


def release() -> None:
    """Free the blocks that are not in use now, and the others when they are done with."""
    _free.clear()
