"""BatchNorm under a batch's own statistics, folded into the first convolution. fold.cpp has the equations."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fewstep.engine.native.library import call, operator


class Fold(torch.autograd.Function):
    """(β, the weight, γ, the patches' mean and covariance, ε) → a weight and a bias."""

    @staticmethod
    def forward(ctx: Any, beta: Tensor, *layer: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.eps = layer
        ctx.save_for_backward(*tensors)
        return fold_forward(beta, tensors, ctx.eps)

    @staticmethod
    def backward(ctx: Any, dfolded: Tensor, dbias: Tensor) -> tuple[Tensor | None, ...]:
        return dbias, *_Backward.apply(dfolded, dbias, *ctx.saved_tensors, ctx.eps), None, None, None


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.eps = arguments
        ctx.save_for_backward(*tensors)
        return fold_backward(tensors[:2], tensors[2:], ctx.eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        dfolded, dbias, *layer = ctx.saved_tensors
        return *fold_second([*cotangents, dfolded, dbias], layer, ctx.eps), None, None, None


@operator
def fold_forward(beta: Tensor, layer: list[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    return _call("fold_forward", [beta], 1, layer, eps)


@operator
def fold_backward(gradients: list[Tensor], layer: list[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    return _call("fold_backward", gradients, 1, layer, eps)


@operator
def fold_second(gradients: list[Tensor], layer: list[Tensor], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _call("fold_second", gradients, 2, layer, eps)


def _call(kernel: str, inputs: list[Tensor], pairs: int, layer: list[Tensor], eps: float) -> Any:
    """The results are `pairs` of one like the weight and one like γ."""
    results = tuple(like.new_empty(like.shape) for like in layer[:2] * pairs)
    tensors = [tensor.contiguous() for tensor in (*inputs, *results, *layer)]
    call("fold", kernel, layer[0].dtype, *tensors, layer[1].shape[0], layer[2].shape[0], eps)
    return results
