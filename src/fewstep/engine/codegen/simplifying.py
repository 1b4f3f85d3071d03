"""Rewriting a graph in the few operators that code is generated for."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fewstep.engine.graphs import inputs_of, with_reshapes
from fewstep.engine.tracing import quietly, record

aten = torch.ops.aten

SOLVE = aten._linalg_solve_ex.default  # noqa: SLF001


def dense_layout(node: Node) -> Tensor:
    """An empty tensor with the node's order of dimensions in memory, and no gaps."""
    value = node.meta["val"]
    return torch.empty_like(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta"))


def simplified(graph: GraphModule) -> GraphModule:
    """Trace again, from inputs without gaps, with no writes in place and with PyTorch's simplest operators."""
    inputs = [torch.empty_like(dense_layout(node), device="cpu") for node in inputs_of(graph)]
    with quietly():
        graph = record(torch.func.functionalize(with_reshapes(_without_lu_factors(graph))), inputs, _decompositions())
    graph.graph.eliminate_dead_code()
    return graph


def _without_lu_factors(graph: GraphModule) -> GraphModule:
    """Have a solve's derivative start from the matrix, since generated code does not keep its factors."""
    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    node: Any
    for node in graph.graph.find_nodes(op="call_function", target=aten.linalg_lu_solve.default):
        factors, _, right = node.args
        if factors.target is operator.getitem and factors.args[0].target is SOLVE and node.kwargs == {"adjoint": True}:
            node.target, node.args, node.kwargs = _solve_transposed, (factors.args[0].args[0], right), {}
    return graph


def _solve_transposed(matrix: Tensor, right: Tensor) -> Tensor:
    return SOLVE(matrix.mT, right)[0]


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions, get_decompositions

    more = get_decompositions([aten._softmax, aten._log_softmax, aten.leaky_relu, aten.gelu, aten.linalg_vector_norm])  # noqa: SLF001
    own = {aten.mean.default: _mean, aten.mean.dim: _mean, aten.addmm.default: _addmm}
    own |= {aten.native_layer_norm.default: _layer_norm}
    return {**dict(core_aten_decompositions().items()), **more, **own}


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // total.numel())


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return a @ b + bias if beta == alpha == 1 else NotImplemented


def _layer_norm(x: Tensor, shape: list[int], scale: Any, shift: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    dims = list(range(-len(shape), 0))
    mean = _mean(x, dims, keepdim=True)
    inverse = (_mean((x - mean) ** 2, dims, keepdim=True) + eps).rsqrt()
    normal = (x - mean) * inverse * (1 if scale is None else scale) + (0 if shift is None else shift)
    return normal.contiguous(), mean, inverse
