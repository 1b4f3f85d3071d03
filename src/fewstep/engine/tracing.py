"""Recording a meta-gradient as a flat graph of tensor operations.

`torch.compile` cannot differentiate twice. A trace needs no differentiating: it already holds both backward passes.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fewstep.data.episode import Episode
from fewstep.engine.plain import task_gradient
from fewstep.engine.rewrites import FasterForms
from fewstep.learners.base import Learner
from fewstep.learners.functional import copy_with, holding, tensors_of

WRITES_INPUTS = "writes_inputs"  # in a graph's `meta`: whether the model updates a buffer in place
DATA_DEPENDENT = "its control flow or its shapes depend on the data"
_SETTING_TYPES = frozenset({bool, int, float, str})


class UntraceableError(Exception):
    """One trace would not stand for every call."""


def settings(modules: Iterable[nn.Module]) -> list[Hashable]:
    """The plain attributes that a trace would take for constants, such as `training`, `steps` or a dropout rate."""
    return [value for module in modules for value in vars(module).values() if type(value) in _SETTING_TYPES]


def trace_task(learner: Learner, episode: Episode) -> GraphModule:
    """(the learner's parameters and buffers, one episode's four tensors) → `task_gradient`.

    The tensors hold no values while tracing, so a model that branches on its data raises and is never half recorded.
    """
    try:
        return _trace(learner, episode, FasterForms())
    except (RuntimeError, ValueError):  # their results are channels-last, which a model's `.view` may not take
        return _trace(learner, episode, contextlib.nullcontext())


def _trace(learner: Learner, episode: Episode, forms: contextlib.AbstractContextManager[object]) -> GraphModule:
    tensors = tensors_of(learner)
    stand_in = copy_with(learner, tensors)  # whatever a forward pass caches on its module stays off the real one
    facts = {}

    def traced(*inputs: Tensor) -> list[Tensor]:
        leaves = {
            name: value.detach().requires_grad_() if own.requires_grad else value
            for (name, own), value in zip(tensors.items(), inputs, strict=False)
        }
        versions = [value._version for value in inputs]
        with holding(stand_in, leaves), forms:
            results = task_gradient(stand_in, Episode(*inputs[len(tensors) :]))
        facts[WRITES_INPUTS] = versions != [value._version for value in inputs]
        return results

    generators, before = (random.getstate(), np.random.get_state()), settings(stand_in.modules())
    try:
        graph = _record(traced, graph_inputs(learner, episode))
        if pickle.dumps(generators) != pickle.dumps((random.getstate(), np.random.get_state())):
            raise UntraceableError("it draws random numbers from Python or NumPy")
        if settings(stand_in.modules()) != before:
            raise UntraceableError("its forward pass changes its own attributes")
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
    graph.graph.eliminate_dead_code()
    if any(free_unbacked_symbols(value) for value in _values(graph)):
        raise UntraceableError(DATA_DEPENDENT)
    graph.recompile()
    graph.meta.update(facts)
    return graph


def _values(graph: GraphModule) -> list[Any]:
    values = (node.meta.get("val") for node in graph.graph.nodes)
    return [value for value in values if isinstance(value, Tensor | torch.SymInt | torch.SymFloat)]


def graph_inputs(learner: Learner, episode: Episode) -> list[Tensor]:
    # Fresh copies, because a trace takes one tensor given twice (support as query, say) for a single input.
    examples = (tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in episode)
    return [*(tensor.detach() for tensor in tensors_of(learner).values()), *examples]


def batch_over_tasks(graph: GraphModule, inputs: Sequence[Tensor]) -> GraphModule:
    """The same graph for episodes stacked along a new first dimension, with its results summed over them."""
    in_dims = (None,) * (len(inputs) - 4) + (0,) * 4
    # Batching changes strides, so each `view` becomes a `reshape`. That may copy, so first nothing may write in place.
    one_task = [*inputs[:-4], *(stacked[0] for stacked in inputs[-4:])]
    graph = _record(torch.func.functionalize(graph), one_task)
    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
    graph.recompile()

    def batched(*values: Tensor) -> list[Tensor]:
        return [result.sum(0) for result in torch.vmap(graph, in_dims)(*values)]

    return _record(batched, inputs)


def _record(function: Callable[..., Any], inputs: Sequence[Tensor]) -> GraphModule:
    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
