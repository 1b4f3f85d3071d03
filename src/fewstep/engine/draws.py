"""Taking the random draws out of a graph, so that tasks can be batched and each still draws from its own stream."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from fewstep.engine.batching import examples
from fewstep.engine.graphs import inputs_of, is_random, outputs_of, part
from fewstep.engine.tracing import quietly, record
from fewstep.randomness import Stream

aten = torch.ops.aten

# These read only the layout of their first argument.
_IN_PLACE = (aten.bernoulli_, aten.uniform_, aten.normal_, aten.exponential_, aten.random_)
_LIKE = (aten.rand_like, aten.randn_like, aten.randint_like)


class Draws:
    """The draws of a graph, and the `graph` that takes their results as further inputs."""

    def __init__(self, graph: GraphModule) -> None:
        self._nodes = [node for node in graph.graph.nodes if is_random(node)]
        graph = part(graph, inputs_of(graph), outputs_of(graph))
        last = inputs_of(graph)[-1]
        for index, node in enumerate([node for node in graph.graph.nodes if is_random(node)]):
            with graph.graph.inserting_after(last):
                last = graph.graph.placeholder(f"drawn_{index}")
            last.meta["val"], node.kwargs = node.meta["val"], {}
            if node.target.overloadpacket in _IN_PLACE:
                node.target, node.args = aten.copy_.default, (node.args[0], last)
            else:
                node.target, node.args = aten.clone.default, (last,)
        graph.recompile()
        with quietly():
            self.graph = record(graph, examples(graph))

    def make(self, streams: Sequence[Stream | None]) -> list[Tensor]:
        """Draw for each task. The results of several tasks are stacked."""
        rows = []
        for stream in streams:
            with stream.active_in_torch() if stream else contextlib.nullcontext():
                rows.append(list(map(_draw, self._nodes)))
        return rows[0] if len(rows) == 1 else [torch.stack(column) for column in zip(*rows, strict=True)]


def has_separate_draws(graph: GraphModule) -> bool:
    """Whether the graph draws, and none of its draws depends on what it computes."""
    nodes: list[Any] = [node for node in graph.graph.nodes if is_random(node)]
    return bool(nodes) and all(
        len(node.all_input_nodes) == (node.target.overloadpacket in (*_IN_PLACE, *_LIKE)) for node in nodes
    )


def _draw(node: Any) -> Tensor:
    def blank(source: Node) -> Any:
        like = source.meta["val"]
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

    return node.target(*map_arg(node.args, blank), **node.kwargs)
