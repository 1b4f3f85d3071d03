"""Recording what a learner computes as a flat graph of tensor operations.

`torch.compile` cannot differentiate twice. A trace needs no differentiating: it already holds both backward passes.
"""

import contextlib
import logging
import pickle
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from fewstep.engine.errors import DATA_DEPENDENT, CannotCompileError, UntraceableError
from fewstep.engine.fast_layers import FastLayers
from fewstep.engine.graphs import pruned, writes_constants
from fewstep.engine.guard import without_side_effects
from fewstep.engine.precision import HalfProducts
from fewstep.learners.base import Learner
from fewstep.learners.functional import holding, tensors_of


@dataclass(frozen=True)
class Trace:
    """`graph` maps the learner's parameters and buffers, and then the arguments' tensors, to the result's."""

    graph: GraphModule
    layout: TreeSpec
    holes: list[bool]  # where the result holds None

    def result(self, tensors: Iterable[Any]) -> Any:
        """Arrange the graph's outputs as the traced function returned them."""
        rest = iter(tensors)
        return tree_unflatten([None if hole else next(rest) for hole in self.holes], self.layout)


class AnyStep:
    """Stands for a step's number. Any use of it raises, so a trace that succeeds holds for every step."""

    def _used(self, *_: object) -> NoReturn:
        raise UntraceableError("it depends on the step")

    __bool__ = __eq__ = __ne__ = __hash__ = __index__ = __format__ = __str__ = _used


@contextlib.contextmanager
def modes(half: bool, fast_layers: bool, fusing: bool = True) -> Iterator[None]:
    """Turn on `HalfProducts` and `FastLayers`, as asked."""
    with (
        HalfProducts() if half else contextlib.nullcontext(),
        FastLayers(fusing, half) if fast_layers else contextlib.nullcontext(),
    ):
        yield


def trace(learner: Learner, function: Callable[..., Any], arguments: Sequence[Any], half: bool = False) -> Trace:
    """Record `function(*arguments)`. Whatever in the arguments is not a tensor is taken for a constant.

    The tensors hold no values while tracing, so a model that branches on its data raises and is never half recorded.
    """
    with quietly():
        try:
            try:
                return _trace(learner, function, arguments, modes(half, fast_layers=True))
            except RuntimeError:  # the fast layers have two derivatives, and a model may take its own
                return _trace(learner, function, arguments, modes(half, fast_layers=False))
        except CannotCompileError:
            raise
        except Exception as error:  # a model can be untraceable in any way
            raise CannotCompileError(f"the model cannot be traced: {cause(error)}") from error


def _trace(
    learner: Learner,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    layer_modes: contextlib.AbstractContextManager[object],
) -> Trace:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # it brings sympy, which is slow to import

    tensors, (leaves, layout) = tensors_of(learner), tree_flatten(list(arguments))
    found: list[Any] = []

    def traced(*inputs: Tensor) -> list[Tensor]:
        rest = iter(inputs)
        with torch.enable_grad():
            held = {
                name: next(rest).detach().requires_grad_() if own.requires_grad else next(rest)
                for name, own in tensors.items()
            }
        given = tree_unflatten([next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout)
        with holding(learner, held), layer_modes, recording_calls():
            results, shape = tree_flatten(function(*given))
            if any(held.get(name) is not tensor for name, tensor in tensors_of(learner).items()):
                raise UntraceableError("a pass replaces one of its buffers")
        if not all(result is None or isinstance(result, Tensor) for result in results):
            raise UntraceableError("it returns something other than tensors")
        found[:] = shape, [result is None for result in results]
        return [result for result in results if result is not None]

    # Fresh tensors, because a trace takes one given twice (support as query, say) for a single input.
    examples = [
        torch.empty_like(leaf, memory_format=torch.contiguous_format) for leaf in leaves if isinstance(leaf, Tensor)
    ]
    with _without_python_draws(), without_side_effects(learner) as recording_calls:
        graph = record(traced, [*(tensor.detach() for tensor in tensors.values()), *examples])
    constants = [getattr(graph, node.target) for node in graph.graph.find_nodes(op="get_attr")]
    own = {tensor.untyped_storage().data_ptr() for tensor in tensors.values() if tensor.numel()}
    if any(isinstance(value, Tensor) and value.untyped_storage().data_ptr() in own for value in constants):
        raise UntraceableError("it reaches a parameter or a buffer by a reference of its own, such as a plain list")
    if writes_constants(graph):
        raise UntraceableError("it writes to a tensor that is neither a parameter nor a buffer")
    graph = pruned(graph)
    values = (node.meta.get("val") for node in graph.graph.nodes)
    if any(free_unbacked_symbols(v) for v in values if isinstance(v, Tensor | torch.SymInt | torch.SymFloat)):
        raise UntraceableError(DATA_DEPENDENT)
    return Trace(graph, *found)


def record(function: Callable[..., Any], inputs: Sequence[Tensor], decompositions: Any = None) -> GraphModule:
    """Trace a function of tensors, without computing any values."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, decompositions, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


@contextlib.contextmanager
def _without_python_draws() -> Iterator[None]:
    """Refuse a trace that draws from Python's or NumPy's generator, and restore both."""
    generators = random.getstate(), np.random.get_state()
    try:
        yield
        if pickle.dumps(generators) != pickle.dumps((random.getstate(), np.random.get_state())):
            raise UntraceableError("it draws random numbers from Python or NumPy")
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def cause(error: Exception) -> str:
    """Describe an error in one line that completes "… because"."""
    if isinstance(error, UntraceableError):
        return str(error)
    if "DataDependent" in type(error).__name__ or "DynamicOutputShape" in type(error).__name__:
        return DATA_DEPENDENT
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence the tracebacks and advice that PyTorch logs while tracing, so that a failure is reported once."""
    loggers = [logging.getLogger(name) for name in ("torch._inductor", "torch._subclasses", "torch.fx")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.(_|jit|fx|utils)")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
