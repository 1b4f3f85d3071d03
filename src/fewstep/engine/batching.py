"""How many tasks to compute at once. The choice is by rule, not by timing, so that a run repeats exactly."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from fewstep.engine.tracing import WRITES_INPUTS

CPU_BUDGET_BYTES = 4 * 2**30


class Plan(NamedTuple):
    width: int = 1  # tasks batched into one call
    workers: int = 1  # calls at the same time, each on a thread of its own
    whole: bool = False  # one call takes every task's tensors, side by side


def plan(graph: GraphModule, tasks: int, device: torch.device, limit: int | None) -> Plan:
    """The largest chunk that divides `tasks`, fits in memory and is within `limit`."""
    operators = {node.target for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    # In order and one by one, tasks draw the same dropout masks and leave the same buffers as on the plain path.
    if graph.meta[WRITES_INPUTS] or any(torch.Tag.nondeterministic_seeded in op.tags for op in operators):
        return Plan()
    limit = limit or max(1, _budget(device) // _bytes_per_task(graph))
    if device.type == "cpu" and torch.ops.aten.convolution.default in operators:
        # Batching would make grouped convolutions, which are slower on a CPU.
        return Plan(workers=min(tasks, limit, torch.get_num_threads()))
    return Plan(width=max(size for size in range(1, min(tasks, limit) + 1) if tasks % size == 0))


def _budget(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory // 2 if device.type == "cuda" else CPU_BUDGET_BYTES


def _bytes_per_task(graph: GraphModule) -> int:
    """An upper bound: as if nothing were freed or fused."""
    results = (node.meta.get("val") for node in graph.graph.nodes if not getattr(node.target, "is_view", False))
    return max(1, sum(result.numel() * result.element_size() for result in results if isinstance(result, Tensor)))
