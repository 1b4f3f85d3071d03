"""BatchNorm, max-pool and ReLU as one function that can be differentiated twice. normalize.cpp has the equations."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fewstep.engine.native.library import call, operator
from fewstep.engine.native.memory import new_images, pixels


class BlockOptions(NamedTuple):
    eps: float
    slope: float  # of the activation below 0: 1 is none
    pooled: bool  # over 2×2 pixels
    own: bool  # the statistics are the batch's own, and so move with it


def statistics_of(z: Tensor) -> Tensor:
    """(2, channels): the mean and the variance."""
    return _Moments.apply(z)


def normalized(z: Tensor, statistics: Tensor, gamma: Tensor, beta: Tensor, options: BlockOptions) -> Tensor:
    return _Normalize.apply(z, statistics.detach() if options.own else statistics, gamma, beta, options)


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        statistics = moments(z)
        ctx.save_for_backward(z, statistics)
        return statistics

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        z, statistics = ctx.saved_tensors
        to_mean, to_variance = (upstream * (z.shape[1] / z.numel()))[..., None, None]
        return torch.addcmul(to_mean, z - statistics[0, :, None, None], to_variance, value=2).to(z.dtype)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, statistics: Tensor, gamma: Tensor, beta: Tensor, options: BlockOptions) -> Tensor:
        ctx.save_for_backward(z, statistics, gamma, beta)
        ctx.options = options
        return normalize(z, statistics, gamma, beta, *options)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        z, statistics, gamma, beta = ctx.saved_tensors
        dz, dgamma, dbeta = _Backward.apply(upstream, z, statistics, gamma, beta, ctx.options)
        dstatistics = None
        if ctx.needs_input_grad[1]:
            r = (statistics[1] + ctx.options.eps).rsqrt()
            dstatistics = torch.stack([dbeta, 0.5 * r * dgamma]) * (-gamma * r)
        return dz, dstatistics, dgamma, dbeta, None


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, upstream: Tensor, z: Tensor, statistics: Tensor, gamma: Tensor, beta: Tensor, options: BlockOptions
    ) -> tuple[Tensor, Tensor, Tensor]:
        upstream = pixels(upstream)
        dz, dgamma, dbeta = normalize_backward(upstream, z, statistics, gamma, beta, *options)
        ctx.save_for_backward(upstream, dgamma, dbeta, z, statistics, gamma, beta)
        ctx.options = options
        return dz, dgamma, dbeta

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        to_upstream, to_z, to_gamma = normalize_second(list(cotangents), *ctx.saved_tensors, *ctx.options)
        to_statistics = None
        if ctx.needs_input_grad[2]:
            _, dgamma, dbeta, _, statistics, gamma, _ = ctx.saved_tensors
            r, ugamma = (statistics[1] + ctx.options.eps).rsqrt(), cotangents[1]
            to_statistics = -r * torch.stack([ugamma * dbeta, 0.5 * r * (gamma * to_gamma + ugamma * dgamma)])
        return to_upstream, to_z, to_statistics, to_gamma, None, None


@operator
def moments(z: Tensor) -> Tensor:
    channels = z.shape[1]
    statistics = z.new_empty(2, channels, dtype=torch.promote_types(z.dtype, torch.float32))
    call("normalize", "moments", z.dtype, pixels(z), statistics, z.numel() // channels, channels)
    return statistics


@operator
def normalize(
    z: Tensor, statistics: Tensor, gamma: Tensor, beta: Tensor, eps: float, slope: float, pooled: bool, own: bool
) -> Tensor:
    images, channels, height, width = z.shape
    y = new_images(z, images, channels, height >> pooled, width >> pooled)
    _call("normalize", z, [y], [statistics, gamma, beta], eps, slope, pooled, own)
    return y


@operator
def normalize_backward(
    upstream: Tensor,
    z: Tensor,
    statistics: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    slope: float,
    pooled: bool,
    own: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    results = new_images(z, *z.shape), gamma.new_empty(gamma.shape), gamma.new_empty(gamma.shape)
    _call("normalize_backward", z, [pixels(upstream), *results], [statistics, gamma, beta], eps, slope, pooled, own)
    return results


@operator
def normalize_second(
    cotangents: list[Tensor],
    upstream: Tensor,
    dgamma: Tensor,
    dbeta: Tensor,
    z: Tensor,
    statistics: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    slope: float,
    pooled: bool,
    own: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    u, ugamma, ubeta = cotangents
    results = new_images(z, *upstream.shape), new_images(z, *z.shape), gamma.new_empty(gamma.shape)
    tensors = [pixels(upstream), pixels(u), ugamma.contiguous(), ubeta.contiguous(), dgamma, dbeta, *results]
    _call("normalize_second", z, tensors, [statistics, gamma, beta], eps, slope, pooled, own)
    return results


def _call(kernel: str, z: Tensor, tensors: list[Tensor], layer: list[Tensor], *options: float) -> None:
    call("normalize", kernel, z.dtype, pixels(z), *tensors, *[each.contiguous() for each in layer], *z.shape, *options)
