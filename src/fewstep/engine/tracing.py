"""Recording a meta-gradient as a flat graph of tensor operations.

`torch.compile` cannot differentiate twice. A trace needs no differentiating: it already holds both backward passes.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fewstep.data.episode import Episode
from fewstep.data.labels import assuming
from fewstep.engine.plain import task_gradient
from fewstep.engine.rewrites import FasterForms
from fewstep.learners.base import Learner
from fewstep.learners.functional import holding, loose_values, tensors_of

WRITES_INPUTS = "writes_inputs"  # in a graph's `meta`: whether the model updates a buffer in place
DATA_DEPENDENT = "its control flow or its shapes depend on the data"
_SETTING_TYPES = frozenset({bool, int, float, str, np.float32, np.float64, np.int64, Tensor})


class UntraceableError(Exception):
    """One trace would not stand for every call."""


def settings(modules: Iterable[nn.Module]) -> list[Hashable]:
    """The plain attributes that a trace would take for constants, such as `training`, `steps` or a dropout rate."""
    values = [value for module in modules for value in vars(module).values() if type(value) in _SETTING_TYPES]
    return [(id(value), value._version) if type(value) is Tensor else value for value in values]


def trace_task(learner: Learner, *episodes: Episode) -> GraphModule:
    """(the learner's parameters and buffers, each episode's four tensors) → `task_gradient`.

    The tensors hold no values while tracing, so a model that branches on its data raises and is never half recorded.
    """
    try:
        return _trace(learner, episodes, FasterForms())
    except (RuntimeError, ValueError):  # their results are channels-last, which a model's `.view` may not take
        return _trace(learner, episodes, contextlib.nullcontext())


def _trace(
    learner: Learner, episodes: Sequence[Episode], forms: contextlib.AbstractContextManager[object]
) -> GraphModule:
    tensors = tensors_of(learner)
    facts = {}

    def traced(*inputs: Tensor) -> list[Tensor]:
        leaves = {
            name: value.detach().requires_grad_() if own.requires_grad else value
            for (name, own), value in zip(tensors.items(), inputs, strict=False)
        }
        versions = [value._version for value in inputs]
        with holding(learner, leaves), forms:
            starts = range(len(tensors), len(inputs), 4)
            results = task_gradient(learner, *(Episode(*inputs[start : start + 4]) for start in starts))
        facts[WRITES_INPUTS] = versions != [value._version for value in inputs]
        return results

    with _without_side_effects(learner), assuming(learner._classes(episodes[0])):
        graph = _record(traced, graph_inputs(learner, *episodes))
    constants = [getattr(graph, node.target) for node in graph.graph.find_nodes(op="get_attr")]
    own = {tensor.untyped_storage().data_ptr() for tensor in tensors.values() if tensor.numel()}
    if any(isinstance(value, Tensor) and value.untyped_storage().data_ptr() in own for value in constants):
        raise UntraceableError("it reaches a parameter or a buffer by a reference of its own, such as a plain list")
    graph.graph.eliminate_dead_code()
    if any(free_unbacked_symbols(value) for value in _values(graph)):
        raise UntraceableError(DATA_DEPENDENT)
    graph.recompile()
    graph.meta.update(facts)
    return graph


@contextlib.contextmanager
def _without_side_effects(learner: Learner) -> Iterator[None]:
    """A compiled program would not repeat what a pass does in Python. Undo any such thing, and refuse the trace."""
    modules = list(learner.modules())
    generators, before = (random.getstate(), np.random.get_state()), settings(modules)
    stores: list[Any] = [vars(module) for module in modules]
    stores += [v for module in modules for v in vars(module).values() if type(v) in (list, dict)]
    contents = [store.copy() for store in stores]
    try:
        yield
        if pickle.dumps(generators) != pickle.dumps((random.getstate(), np.random.get_state())):
            raise UntraceableError("it draws random numbers from Python or NumPy")
        kept = (v for module in modules if not isinstance(module, nn.RNNBase) for v in loose_values(module))
        if any(map(is_fake, kept)) or settings(modules) != before:
            raise UntraceableError("its forward pass changes its own attributes")
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        for store, old in zip(stores, contents, strict=True):
            store.clear()
            (store.extend if isinstance(store, list) else store.update)(old)


def _values(graph: GraphModule) -> list[Any]:
    values = (node.meta.get("val") for node in graph.graph.nodes)
    return [value for value in values if isinstance(value, Tensor | torch.SymInt | torch.SymFloat)]


def graph_inputs(learner: Learner, *episodes: Episode) -> list[Tensor]:
    # Fresh copies, because a trace takes one tensor given twice (support as query, say) for a single input.
    examples = (
        tensor.detach().clone(memory_format=torch.contiguous_format) for episode in episodes for tensor in episode
    )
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
