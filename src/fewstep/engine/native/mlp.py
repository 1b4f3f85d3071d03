"""First and second derivatives of a loss on a ReLU MLP's outputs, in its weights. mlp.cpp has the equations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewstep.engine.native.library import call

OfOutputs = Callable[[Tensor], Tensor]  # (rows, outputs) → a sum of one term for each row

_TILE = 64


class Shape(NamedTuple):
    inputs: int
    width: int
    depth: int
    units: int  # of the last layer
    extras: int  # further outputs, which are the last of the weights


def order(x: Tensor) -> Tensor:
    """An order of the rows in which neighbours are alike, which makes every pass over them faster."""
    rows = torch.empty(len(x), dtype=torch.int64)
    call("mlp", "mlp_order", x.dtype, x.contiguous(), rows, *x.shape)
    return rows


class Pass:
    """The network at one vector of weights, on the rows of x."""

    def __init__(self, shape: Shape, weights: Tensor, x: Tensor) -> None:
        self._weights, rows = weights.detach().contiguous(), len(x)
        places = -(-rows // _TILE) * (shape.inputs + shape.depth * (shape.width + 1) + shape.units + 2)
        self._kept = (torch.empty(places, dtype=torch.int32), x.new_empty(places, _TILE), rows, *shape)
        y = x.new_empty(shape.units + shape.extras, rows)
        call("mlp", "mlp_forward", x.dtype, self._weights, x.contiguous(), y, *self._kept)
        self.outputs = y.T

    def gradient(self, function: OfOutputs) -> Tensor:
        return self._backward(None, _slope(function, self.outputs)[1].T.contiguous(), None)

    def hessian(self, function: OfOutputs, at_minimum: bool = False) -> Callable[[Tensor], Tensor]:
        """v ↦ H v. Where the function has no slope in the outputs, a third of the work falls away."""
        with torch.enable_grad():
            free, slope = _slope(function, self.outputs, create_graph=True)
            rows = [torch.autograd.grad(total, free, retain_graph=True)[0].T for total in slope.sum(0)]
        own, bends = None if at_minimum else slope.detach().T.contiguous(), torch.stack(rows).contiguous()
        return lambda direction: self._backward(direction.contiguous(), own, bends)

    def _backward(self, *given: Tensor | None) -> Tensor:
        sums = torch.zeros_like(self._weights)
        pointers = [sums.new_empty(0) if each is None else each for each in given]  # an empty tensor's is null
        call("mlp", "mlp_backward", sums.dtype, self._weights, *pointers, sums, *self._kept)
        return sums


def gradient(shape: Shape, weights: Tensor, x: Tensor, function: OfOutputs) -> Tensor:
    """Return the gradient of `function` in the weights. It can be differentiated once more."""
    return _Gradient.apply(weights, Pass(shape, weights, x), function)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, at: Pass, function: OfOutputs) -> Tensor:
        ctx.hessian = functools.cache(lambda: at.hessian(function))
        return at.gradient(function)

    @staticmethod
    def backward(ctx: Any, direction: Tensor) -> tuple[Tensor, None, None]:
        return _Symmetric.apply(direction, ctx.hessian()), None, None


class _Symmetric(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, direction: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.product = product
        return product(direction)

    @staticmethod
    def backward(ctx: Any, direction: Tensor) -> tuple[Tensor, None]:
        return _Symmetric.apply(direction, ctx.product), None


def _slope(function: OfOutputs, outputs: Tensor, create_graph: bool = False) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        free = outputs.detach().requires_grad_()
        return free, torch.autograd.grad(function(free), free, create_graph=create_graph)[0]
