"""Convolution whose derivatives of every order are plain convolutions.

⟨y, conv(x, w)⟩ is linear in each of x, w and y. So its three gradients are three functions of the other two, and
the derivative of each is made of those same three.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewstep.engine.native.library import call, operator
from fewstep.engine.native.memory import new_images, pixels

_X, _WEIGHT, _Y = range(3)
_MIN_CHANNELS = 8
_WEIGHTS_PER_TILE = 2**12  # transforming more weights than this for each tile costs more than it saves
_WIDE, _WIDE_TILES = 256, 5  # with this many channels the weights are transformed in cache, which few tiles repay


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    x_shape: torch.Size
    weight_shape: torch.Size

    @property
    def is_3x3(self) -> bool:
        plain = self.stride == self.dilation == (1, 1) and self.groups == 1
        return plain and self.weight_shape[2:] == (3, 3) and self.padding in ((0, 0), (1, 1), (2, 2))

    @property
    def suits_winograd(self) -> bool:
        (images, inputs, height, width), outputs = self.x_shape, self.weight_shape[0]
        tiles = images * -(-height // 4) * -(-width // 4)
        pays = inputs * outputs <= _WEIGHTS_PER_TILE * tiles or (min(inputs, outputs) >= _WIDE and tiles >= _WIDE_TILES)
        return self.is_3x3 and min(inputs, outputs) >= _MIN_CHANNELS and pays


def convolution(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    return _Third.apply(_Y, geometry, x, weight)


class _Third(torch.autograd.Function):
    """One of x, the weight and y, from the other two in that order."""

    @staticmethod
    def forward(ctx: Any, wanted: int, geometry: Geometry, first: Tensor, second: Tensor) -> Tensor:
        ctx.wanted, ctx.geometry = wanted, geometry
        ctx.save_for_backward(first, second)
        ctx.set_materialize_grads(False)
        native = first.is_cpu and first.dtype in (torch.float32, torch.float64) and geometry.suits_winograd
        return (_winograd if native else _pytorch)(wanted, geometry, first, second)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        three = list(ctx.saved_tensors)
        three.insert(ctx.wanted, upstream)
        given = [role for role in range(3) if role != ctx.wanted]
        gradients = [
            _Third.apply(role, ctx.geometry, *three[:role], *three[role + 1 :])
            if needed and upstream is not None
            else None
            for role, needed in zip(given, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *gradients


def _winograd(wanted: int, geometry: Geometry, first: Tensor, second: Tensor) -> Tensor:
    padding = geometry.padding[0]
    if wanted == _WEIGHT:
        return convolve_to_weight(first, second, padding)
    return convolve(first, second, padding, False) if wanted == _Y else convolve(second, first, 2 - padding, True)


def _pytorch(wanted: int, geometry: Geometry, first: Tensor, second: Tensor) -> Tensor:
    settings = (geometry.stride, geometry.padding, geometry.dilation, False, (0, 0), geometry.groups)
    if wanted == _Y:
        return torch.ops.aten.convolution(first, second, None, *settings)
    # The tensor whose gradient is wanted is asked for its shape only.
    shape = geometry.x_shape if wanted == _X else geometry.weight_shape
    if wanted == _X and first.is_cpu:  # and for its layout
        absent = torch.empty(shape, dtype=first.dtype, memory_format=torch.channels_last)
    else:
        absent = first.new_empty(1).expand(shape)
    both = (absent, first) if wanted == _X else (first, absent)
    mask = (wanted == _X, wanted == _WEIGHT, False)
    return torch.ops.aten.convolution_backward(second, *both, None, *settings, mask)[wanted]


@operator
def convolve(x: Tensor, weight: Tensor, padding: int, backward: bool) -> Tensor:
    """With `backward`, by the flipped filters from outputs to inputs."""
    images, inputs, height, width = x.shape
    outputs, growth = weight.shape[backward], 2 * padding - 2
    y = new_images(x, images, outputs, height + growth, width + growth)
    sizes = images, inputs, height, width, outputs
    call("winograd", "convolve", x.dtype, pixels(x), weight.contiguous(), y, *sizes, padding, backward)
    return y


@operator
def convolve_to_weight(x: Tensor, upstream: Tensor, padding: int) -> Tensor:
    outputs = upstream.shape[1]
    gradient = x.new_empty(outputs, x.shape[1], 3, 3)
    call("winograd", "convolve_to_weight", x.dtype, pixels(x), pixels(upstream), gradient, *x.shape, outputs, padding)
    return gradient
