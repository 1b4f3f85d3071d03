"""Choosing how many tasks to compute at once, and batching graphs. Nothing is timed, so a run repeats exactly."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from fewstep.engine.graphs import draws, inputs_of, join_decompositions, size_of, with_reshapes, writes_inputs
from fewstep.engine.tracing import record

CPU_BUDGET_BYTES = 4 * 2**30


class Plan(NamedTuple):
    width: int = 1  # tasks batched into one call
    workers: int = 1  # calls at the same time, each on a thread of its own


def plan(graphs: Sequence[GraphModule], tasks: int, device: torch.device, direct: bool, limit: int | None) -> Plan:
    """Choose the largest chunk that fits in memory and is within `limit`.

    Tasks run one by one if they write to buffers, one per thread for a conv net on a CPU (`direct`), one by one if they
    draw random numbers, and otherwise batched, in a chunk that divides `tasks`.
    """
    if any(map(writes_inputs, graphs)):  # in order, tasks leave the same buffers as on the plain path
        return Plan()
    # An upper bound, as if nothing were freed or fused.
    per_task = max(size_of([node for node in graph.graph.nodes if node.op != "placeholder"]) for graph in graphs)
    limit = limit or max(1, _budget(device) // max(1, per_task))
    if direct:  # batching would make grouped convolutions, which are slower on a CPU
        return Plan(workers=min(tasks, limit, torch.get_num_threads()))
    if any(map(draws, graphs)):  # one batched draw cannot come from each task's own stream
        return Plan()
    return Plan(width=max(size for size in range(1, min(tasks, limit) + 1) if tasks % size == 0))


def _budget(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory // 2 if device.type == "cuda" else CPU_BUDGET_BYTES


def examples(graph: GraphModule, shared: int = 0, width: int = 1) -> list[Tensor]:
    """Make empty tensors like a graph's inputs. With a `width`, those after the first `shared` are stacked."""
    values = [node.meta["val"] for node in inputs_of(graph)]
    return [
        torch.empty_strided(v.shape, v.stride(), dtype=v.dtype, device=v.device)
        if index < shared or width == 1
        else torch.empty((width, *v.shape), dtype=v.dtype, device=v.device)
        for index, v in enumerate(values)
    ]


def batchable(graph: GraphModule) -> GraphModule:
    """Prepare a graph for `vmap`, which changes strides: `view` becomes `reshape`, and nothing writes in place."""
    graph = record(torch.func.functionalize(graph), examples(graph))
    for node in graph.graph.nodes:  # `vmap` has no channels-last, and a layout changes no value
        if node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
            node.update_kwarg("memory_format", torch.contiguous_format)
    return with_reshapes(graph)


def batched(graph: GraphModule, shared: int, width: int, summed: bool) -> GraphModule:
    """The same graph for tasks stacked along a new first dimension. Its first `shared` inputs are the same for all."""
    inputs = examples(graph, shared, width)
    mapped = torch.vmap(batchable(graph), (None,) * shared + (0,) * (len(inputs) - shared))

    def whole(*values: Tensor) -> list[Tensor]:
        return [result.sum(0) if summed else result.contiguous() for result in mapped(*values)]

    graph = record(whole, inputs)
    joined = join_decompositions(graph, torch.ops.aten._linalg_eigh.default)  # noqa: SLF001
    return graph if joined is graph else record(joined, inputs)
