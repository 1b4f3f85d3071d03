"""BatchNorm in training, over examples that are spread across processes, on any device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fewstep.training.distributed.process_group import ProcessGroup


def shared_batch_norm(
    processes: ProcessGroup,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Compute this process's rows of `F.batch_norm` of the whole batch. Each process holds at least one example."""
    if not training:
        return F.batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    with torch.no_grad():
        mean, variance = torch.batch_norm_update_stats(wide, None, None, 0.0)
        own = torch.stack([mean, variance, torch.full_like(mean, x.numel() // x.shape[1])])
        means, variances, counts = processes.all_reduce([processes.own_row(own)])[0].unbind(1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean).square())).sum(0) / count
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    weight = torch.ones_like(mean) if weight is None else weight.to(wide.dtype)
    bias = torch.zeros_like(mean) if bias is None else bias.to(wide.dtype)
    return _Normalize.apply(wide, weight, bias, mean, variance, count, eps, processes).to(x.dtype)


class _Normalize(torch.autograd.Function):
    """Normalises with shared statistics. The gradient in x includes what passes through them from all processes.

    The gradients in the weight and the bias are of this process's examples, and are summed later.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        var: Tensor,
        n: Tensor,
        eps: float,
        processes: ProcessGroup,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var, n)
        ctx.eps, ctx.processes = eps, processes
        return F.batch_norm(x, mean, var, weight, bias, training=False, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        scale = (variance + ctx.eps).rsqrt()
        direct, in_weight, in_bias = torch.ops.aten.native_batch_norm_backward(
            upstream, x, weight, mean, variance, mean, scale, False, ctx.eps, [True] * 3
        )
        all_weight, all_bias = ctx.processes.all_reduce([in_weight, in_bias])
        # (γ/σ)·(Σdy + x̂·Σdy·x̂)/n is affine in x̂, so the same kernel computes it.
        factor = weight * scale / count
        indirect = F.batch_norm(x, mean, variance, factor * all_weight, factor * all_bias, training=False, eps=ctx.eps)
        return direct.sub_(indirect), in_weight, in_bias, None, None, None, None, None
