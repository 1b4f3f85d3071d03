"""A first conv block that never stores its largest tensor, because BatchNorm is folded into its weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewstep.engine.native.fold import Fold
from fewstep.engine.native.library import call, operator
from fewstep.engine.native.memory import new_images, pixels
from fewstep.engine.native.normalize import BlockOptions

MAX_INPUTS = 4  # fold.cpp has room for their taps


class Stem(NamedTuple):
    """A 3×3 convolution of images that need no gradient."""

    x: Tensor
    weight: Tensor
    padding: int

    def statistics(self) -> Tensor:
        """The mean and the variance of its output, from those of the patches."""
        mean, covariance = patch_moments(self.x, self.padding)
        filters = self.weight.flatten(1).double()
        variance = (filters @ covariance * filters).sum(1)
        return torch.stack([filters @ mean, variance]).to(self.weight.dtype)

    def block(
        self, statistics: Tensor, gamma: Tensor, beta: Tensor, options: BlockOptions, dtype: torch.dtype
    ) -> Tensor:
        """Return the convolution's output after BatchNorm, pooling and the activation."""
        if options.own:
            weight, bias = Fold.apply(beta, self.weight, gamma, *patch_moments(self.x, self.padding), options.eps)
        else:
            scale = gamma * (statistics[1] + options.eps).rsqrt()
            weight, bias = self.weight * scale.view(-1, 1, 1, 1), beta - statistics[0] * scale
        return _Forward.apply(weight, bias, self.x, None, (self.padding, options.slope), dtype)


class _Forward(torch.autograd.Function):
    """Once the `choices` are made this is linear, so it and its transpose are each other's derivative."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, x: Tensor, choices: Tensor | None, options: Any, dtype: torch.dtype
    ) -> Tensor:
        y, made = stem_forward(x, weight, bias, choices, options[0], options[1], dtype)
        ctx.save_for_backward(x, made if choices is None else choices)
        ctx.options = options
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_Transpose.apply(upstream, *ctx.saved_tensors, ctx.options), None, None, None, None


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, upstream: Tensor, x: Tensor, choices: Tensor, options: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, choices)
        ctx.options, ctx.dtype = options, upstream.dtype
        return stem_backward(x, upstream, choices, *options)

    @staticmethod
    def backward(ctx: Any, weight: Tensor, bias: Tensor) -> tuple[Tensor | None, ...]:
        return _Forward.apply(weight, bias, *ctx.saved_tensors, ctx.options, ctx.dtype), None, None, None


@operator
def patch_moments(x: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    taps = 9 * x.shape[1]
    results = x.new_empty(taps, dtype=torch.float64), x.new_empty(taps, taps, dtype=torch.float64)
    call("stem", "patch_moments", x.dtype, pixels(x), *results, *x.shape, padding)
    return results


@operator
def stem_forward(
    x: Tensor, weight: Tensor, bias: Tensor, choices: Tensor | None, padding: int, slope: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The output, and the choices unless they are given."""
    (images, _, height, width), outputs, choosing = x.shape, weight.shape[0], choices is None
    shape = outputs, height // 2 + padding - 1, width // 2 + padding - 1
    y, made = new_images(x, images, *shape, dtype=dtype), new_images(x, images * choosing, *shape, dtype=torch.uint8)
    tensors = pixels(x), weight.contiguous(), bias.contiguous(), y, made if choices is None else choices
    call("stem", "stem_forward", dtype, *tensors, *x.shape, padding, outputs, slope, choosing)
    return y, made


@operator
def stem_backward(x: Tensor, upstream: Tensor, choices: Tensor, padding: int, slope: float) -> tuple[Tensor, Tensor]:
    outputs = upstream.shape[1]
    results = x.new_empty(outputs, x.shape[1], 3, 3), x.new_empty(outputs)
    tensors = pixels(x), pixels(upstream), choices, *results
    call("stem", "stem_backward", upstream.dtype, *tensors, *x.shape, padding, outputs, slope)
    return results
