"""GAP's step in three kernels. Each takes a matrix or a stack of them, so batched tasks are decomposed in one call."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fewstep.engine.native.library import call, operator
from fewstep.rules.gap import NOISE

MAX_ROWS = 160  # beyond it LAPACK's blocked algorithms are faster


def scale(matrix: Tensor, diagonal: Tensor, tau: float | None) -> Tensor | None:
    """`gap.scale`, where the kernels apply."""
    if not matrix.is_cpu or len(matrix) > MAX_ROWS or {matrix.dtype, diagonal.dtype} not in _TYPES:
        return None
    return _Scale.apply(matrix.contiguous(), diagonal, -1.0 if tau is None else float(tau))


_TYPES = ({torch.float32}, {torch.float64})


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, diagonal: Tensor, tau: float) -> Tensor:
        eigenvalues, basis = spectrum(matrix)
        ctx.save_for_backward(matrix, diagonal, basis, eigenvalues)
        ctx.tau = tau
        return in_basis(matrix, diagonal, basis)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        matrix, diagonal, basis, eigenvalues = ctx.saved_tensors
        return *in_basis_backward(upstream, matrix, diagonal, basis, eigenvalues, ctx.tau), None


@operator
def spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """λ and Uᵀ."""
    *stack, rows, _ = matrix.shape
    results = matrix.new_empty(*stack, rows, dtype=torch.float64), matrix.new_empty(*stack, rows, rows)
    _call("spectrum", [matrix, *results])
    return results


@operator
def in_basis(matrix: Tensor, diagonal: Tensor, basis: Tensor) -> Tensor:
    result = matrix.new_empty(matrix.shape)
    _call("in_basis", [matrix, diagonal, basis, result])
    return result


@operator
def in_basis_backward(
    upstream: Tensor, matrix: Tensor, diagonal: Tensor, basis: Tensor, eigenvalues: Tensor, tau: float
) -> tuple[Tensor, Tensor]:
    results = matrix.new_empty(matrix.shape), diagonal.new_empty(diagonal.shape)
    _call("in_basis_backward", [upstream, matrix, diagonal, basis, eigenvalues, *results], tau, NOISE)
    return results


def _call(kernel: str, tensors: list[Tensor], *numbers: float) -> None:
    *stack, rows, columns = tensors[0].shape
    laid_out = [tensor.contiguous() for tensor in tensors]
    call("spectral", kernel, tensors[0].dtype, *laid_out, math.prod(stack), rows, columns, *numbers)


def _takes_stacks(function: Any) -> None:
    def stacked(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        def leading(tensor: Tensor, dim: int | None) -> Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        pairs = zip(arguments, dims, strict=True)
        results = function(*(leading(value, dim) if isinstance(value, Tensor) else value for value, dim in pairs))
        return results, 0 if isinstance(results, Tensor) else (0, 0)

    torch.library.register_vmap(function, stacked)


for _each in (spectrum, in_basis, in_basis_backward):
    _takes_stacks(_each)
