"""Inspecting and transforming traced graphs. A graph takes tensors, and returns a list of tensors."""

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_VIEWS = {op.default for op in (aten.detach, aten.alias, aten.view, aten.t, aten.permute, aten.expand)}


def inputs_of(graph: GraphModule) -> list[Node]:
    return list(graph.graph.find_nodes(op="placeholder", sort=True))


def outputs_of(graph: GraphModule) -> list[Node]:
    return list(graph.graph.output_node().args[0])  # type: ignore[arg-type]


def results_of(node: Node) -> list[Tensor]:
    return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def draws(graph: GraphModule) -> bool:
    """Whether the graph draws random numbers."""
    return any(map(is_random, graph.graph.nodes))


def writes_inputs(graph: GraphModule, first: int | None = None) -> bool:
    """Whether the model updates a buffer in place: any input, or one of the `first`."""
    return _writes(graph, inputs_of(graph)[:first])


def writes_constants(graph: GraphModule) -> bool:
    return _writes(graph, list(graph.graph.find_nodes(op="get_attr")))


def _writes(graph: GraphModule, targets: Sequence[Node]) -> bool:
    given = {memory for node in targets for memory in _memory(node)}
    return any(given & _written(node) for node in graph.graph.nodes)


def size_of(nodes: Collection[Node]) -> int:
    """Return the bytes that the nodes' results take."""
    return sum({key: size for node in nodes for key, size in _memory(node).items()}.values())


def part(
    graph: GraphModule, inputs: Sequence[Node], outputs: Sequence[Node], among: Sequence[Node] | None = None
) -> GraphModule:
    """Extract the subgraph from `inputs` to `outputs`, with its random draws and writes, from `among` or all nodes."""
    given, live = set(inputs), set(outputs)
    read = {memory for node in (*inputs, *outputs) for memory in _memory(node)}
    nodes = [
        node for node in (graph.graph.nodes if among is None else among) if node not in given and node.op != "output"
    ]
    for node in reversed(nodes):
        if node in live or is_random(node) or _written(node) & read:
            live.update([node, *node.all_input_nodes])
            read.update(memory for source in node.all_input_nodes for memory in _memory(source))
    new = Graph()
    copies = {node: new.placeholder(f"given_{index}") for index, node in enumerate(inputs)}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta["val"]
    for node in nodes:
        if node in live:
            copies[node] = new.node_copy(node, copies.__getitem__)
    new.output([copies[node] for node in outputs])
    return GraphModule(graph, new)


def pruned(graph: GraphModule) -> GraphModule:
    """Remove unused nodes, and views that change nothing."""
    steady = not any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in graph.graph.nodes)
    views: dict[object, Node] = {}  # the first node to see each piece of memory in each way
    for node in list(graph.graph.nodes):
        if isinstance(value := node.meta.get("val"), Tensor):
            key = (*_memory(node), value.dtype, repr((value.shape, value.stride(), value.storage_offset())))
            if node.target in _VIEWS and key in views and steady:
                node.replace_all_uses_with(views[key])
            else:
                views[key] = node
    return part(graph, inputs_of(graph), outputs_of(graph))


def without_alphas(graph: GraphModule) -> GraphModule:
    """Turn the `alpha` of each `add` into a product. Inductor drops it when it fuses `add` and `mm` into `addmm`."""
    for node in graph.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if "alpha" in node.kwargs and isinstance(node.args[1], Node):
            with graph.graph.inserting_before(node):
                node.update_arg(1, graph.graph.call_function(aten.mul.Tensor, (node.args[1], node.kwargs["alpha"])))
            node.kwargs = {}
    graph.recompile()
    return graph


def with_reshapes(graph: GraphModule) -> GraphModule:
    """Replace each `view` by `reshape`, for tensors whose strides may not be those of the trace."""
    for node in graph.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):  # noqa: SLF001
            node.target = aten.reshape.default
    graph.recompile()
    return graph


def join_decompositions(graph: GraphModule, solver: Any) -> GraphModule:
    """Make one call of `solver` of all `eigh`s of one size that do not wait for each other.

    It reorders the graph, which must therefore neither write in place nor draw.
    """
    depth: dict[Node, int] = {}
    groups = defaultdict(list)
    for node in graph.graph.nodes:
        depth[node] = max((depth[source] for source in node.all_input_nodes), default=0)
        if node.target is aten._linalg_eigh.default and node.args[1:] in ((), ("L",), ("L", True)):  # noqa: SLF001
            depth[node] += 1
            matrix = node.args[0].meta["val"]
            groups[depth[node], matrix.shape, matrix.dtype].append(node)
    if not groups:
        return graph
    new = Graph()
    copies: dict[Node, Node] = {}
    for level in range(max(depth.values()) + 1):
        for members in (members for key, members in groups.items() if key[0] == level):
            stacked = new.call_function(aten.stack.default, ([copies[node.args[0]] for node in members],))
            solved = new.call_function(solver, (stacked,))
            for index, node in enumerate(members):
                copies[node] = solved
                for user in node.users:
                    whole = new.call_function(operator.getitem, (solved, user.args[1]))
                    copies[user] = new.call_function(aten.select.int, (whole, 0, index))
        for node in graph.graph.nodes:
            if depth[node] == level and node not in copies and node.op != "output":
                copies[node] = new.node_copy(node, copies.__getitem__)
    new.output([copies[node] for node in outputs_of(graph)])
    return GraphModule(graph, new)


def storage_of(value: Tensor) -> int:
    """Identify the memory of a traced tensor, which its views share."""
    return value.untyped_storage()._cdata  # noqa: SLF001


def _memory(node: Node) -> dict[int, int]:
    """The storages of a node's results, which views share, and their sizes."""
    return {storage_of(value): value.untyped_storage().nbytes() for value in results_of(node)}


def _written(node: Node) -> set[int]:
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return set()
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    names = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    if "batch_norm" in schema.name and "backward" not in schema.name and given.get("training"):
        names += ["running_mean", "running_var"]  # their schemas leave this out
    targets = tree_leaves([given.get(name) for name in names])
    return {memory for target in targets if isinstance(target, Node) for memory in _memory(target)}
