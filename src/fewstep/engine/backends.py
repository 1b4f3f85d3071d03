"""Making a graph callable: as it is, as generated C++, or as machine code from PyTorch's Inductor."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule

from fewstep.engine.batching import examples
from fewstep.engine.codegen import function
from fewstep.engine.codegen.lowering import Lowered, UnsupportedError
from fewstep.engine.errors import NO_COMPILER, CannotCompileError
from fewstep.engine.graphs import draws, inputs_of, is_random, outputs_of, part, with_reshapes, without_alphas
from fewstep.engine.native.library import FUNCTIONS
from fewstep.engine.tracing import cause, quietly
from fewstep.randomness import Stream

log = logging.getLogger("fewstep")

T = TypeVar("T")
Runnable = Callable[..., Sequence[Tensor]]  # (the task's random stream or None, *the graph's inputs)


def direct(graph: GraphModule, for_vmap: bool = False) -> Runnable:
    """Run a graph's kernels one after another from Python. A conv net has few, and each releases Python's lock.

    Native kernels are called without PyTorch's dispatcher, unless `for_vmap`, which needs their batching rules.
    """
    graph = with_reshapes(part(graph, inputs_of(graph), outputs_of(graph)))
    with graph.graph.inserting_before():
        stream = graph.graph.placeholder("stream")
    for node in graph.graph.nodes:
        if is_random(node):
            node.target, node.args = _with_stream, (stream, node.target, *node.args)
        elif not for_vmap:
            node.target = FUNCTIONS.get(node.target, node.target)
    graph.recompile()
    return graph.forward


def _with_stream(stream: Stream | None, operator: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Call an operator with PyTorch's generator set to the task's random stream."""
    if stream is None:
        return operator(*arguments, **options)
    with stream.active_in_torch():
        return operator(*arguments, **options)


def generated(graphs: Sequence[GraphModule], shared: int, width: int, summed: bool) -> list[Runnable] | None:
    """Compile graphs as `function.build` describes. Returns None unless it can compile all of them."""
    try:
        functions = function.build(list(map(Lowered, graphs)), shared, width, summed)
    except (UnsupportedError, CannotCompileError) as error:
        log.debug("No C++ is generated for this graph: %s", error)
        return None
    return [functools.partial(_without_stream, each) for each in functions]


def _without_stream(run: Callable[..., Sequence[Tensor]], stream: Stream | None, *tensors: Tensor) -> Sequence[Tensor]:
    return run(*tensors)


def inductor(graph: GraphModule) -> Runnable:
    """Compile a graph to machine code."""
    import torch._inductor  # slow to import, and of no use to a program that only adapts

    inputs = examples(graph)
    options = {
        "cpp_wrapper": inputs[0].is_cpu,  # for a small model, calling each kernel from Python would cost more than it
        "fallback_random": True,  # draw the same random numbers as the plain path
        "cpp.threads": torch.get_num_threads(),
    }
    random = draws(graph)
    try:
        with quietly(), torch.no_grad():
            compiled = torch._inductor.compile(without_alphas(graph), [*inputs], options=options)  # noqa: SLF001
    except Exception as error:
        raise CannotCompileError(f"compiling failed: {cause(error)}") from error
    return lambda stream, *tensors: _with_stream(stream if random else None, compiled, *tensors)


def require_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError) as error:
        raise CannotCompileError(NO_COMPILER) from error


def on_threads(function: Callable[[Any], T], items: Iterable[Any], workers: int) -> Iterator[T]:
    """`map` in order and without autograd, with PyTorch's threads shared out among the workers."""
    threads = max(1, torch.get_num_threads() // workers)

    def run(item: Any) -> T:
        if workers > 1 and torch.get_num_threads() != threads:
            torch.set_num_threads(threads)  # for this worker: threads that have run PyTorch keep their own
        with torch.no_grad():
            return function(item)

    return map(run, items) if workers == 1 else _pool(workers, os.getpid()).map(run, items)


@functools.cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Return a pool that is kept for its threads' scratch memory. A forked process needs a pool of its own."""
    return ThreadPoolExecutor(workers, "fewstep")
