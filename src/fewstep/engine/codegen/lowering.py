"""Turning a graph into steps on numbered buffers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fewstep.engine.codegen import loops
from fewstep.engine.codegen.formulas import ARITHMETIC, C_TYPES, COMPARISONS, SCALAR, literal
from fewstep.engine.codegen.loops import Formula, Step, View
from fewstep.engine.codegen.simplifying import SOLVE, dense_layout, simplified
from fewstep.engine.graphs import draws, inputs_of, outputs_of, results_of, storage_of, writes_inputs
from fewstep.engine.native import library

aten = torch.ops.aten

# Past these, PyTorch's vectorised functions, pairwise sums and blocked products are better.
MAX_ELEMENTS = 2**16  # that go through a function such as exp, or that are summed into one value
MAX_MULTIPLICATIONS = 2**23  # in a product of matrices

_WORK_PER_ELEMENT = 100  # of a native kernel, roughly
_ELEMENTWISE = {*ARITHMETIC, *COMPARISONS, aten.where, aten.clamp, aten.copy}
_FILLS = {aten.full: 1, aten.full_like: 1, aten.scalar_tensor: 0}  # and which argument the value is
_EMPTY = (aten.empty, aten.empty_strided, aten.empty_permuted)
_REDUCTIONS = {aten.sum: ("0", "add_to"), aten.amax: ("-INFINITY", "raise_to"), aten.any: ("false", "raise_to")}


class UnsupportedError(Exception):
    """The graph has an operator, a type or a size that generated code does not handle."""


class Lowered:
    """The steps that compute a graph. The first buffers are its inputs, its constants and its outputs, in that order.

    Attributes:
        inputs: the layouts that the inputs must have, which leave no gaps.
        outputs: those of the outputs.
        kernels: the native kernels that the steps call, by the name of the pointer to each.
        sizes: the bytes in each buffer.
        work: about how many multiplications the steps do.
    """

    def __init__(self, graph: GraphModule) -> None:
        if draws(graph) or writes_inputs(graph):
            raise UnsupportedError("it draws random numbers or writes to an input")
        _check_types(graph)
        layouts = list(map(dense_layout, outputs_of(graph)))
        try:
            graph = simplified(graph)
        except RuntimeError as error:
            raise UnsupportedError(str(error)) from error
        _check_types(graph)
        self.kernels: dict[str, library.Call] = {}
        self.steps: list[Step] = []
        self.sizes: list[int] = []
        self.work = 0
        self._buffers: dict[int, int] = {}  # by the storage that the trace gave a tensor
        self._pending: dict[Node, Formula] = {}  # results that their one user computes for itself
        self._alive: list[object] = []  # so that no other storage gets the identity of one in `_buffers`
        self._done: dict[object, tuple[View, ...]] = {}
        named = graph.graph.find_nodes(op="get_attr")
        self.inputs = [self._declare(node.meta["val"]) for node in inputs_of(graph)]
        self.constants = [getattr(graph, node.target) for node in named]
        for node, constant in zip(named, self.constants, strict=True):
            if constant.storage_offset() or not constant.is_contiguous():
                raise UnsupportedError("a constant is a view")
            self._declare(node.meta["val"])
        self.outputs = [self._new(each.dtype, each.shape, each.stride()) for each in layouts]
        for node in graph.graph.nodes:
            if node.op == "call_function" and not self._is_view(node):
                self._lower(node)
        self._deliver(outputs_of(graph))
        for view in (view for step in self.steps for view in (*step.writes, *step.reads)):
            if (view.offset + _extent(view.shape, view.strides)) * view.dtype.itemsize > self.sizes[view.buffer]:
                raise UnsupportedError("a view reaches past its tensor")

    def _deliver(self, results: list[Node]) -> None:
        """Have each result computed in its output's buffer, or else copied there."""
        moved: dict[int, int] = {}
        for to, view in zip(self.outputs, map(self._view, results), strict=True):
            whole = view[1:] == to[1:] and self.sizes[view.buffer] == self.sizes[to.buffer]
            if whole and view.buffer > self.outputs[-1].buffer and view.buffer not in moved:
                moved[view.buffer] = to.buffer
            else:
                self.steps.append(loops.assignment(to, Formula("{}", (view,))))

        def renamed(views: tuple[View, ...]) -> tuple[View, ...]:
            return tuple(view._replace(buffer=moved.get(view.buffer, view.buffer)) for view in views)

        self.steps = [Step(step.code, renamed(step.writes), renamed(step.reads)) for step in self.steps]

    def _new(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None) -> View:
        layout = loops.contiguous_strides(shape) if strides is None else tuple(strides)
        self.sizes.append(_extent(shape, layout) * dtype.itemsize)
        return View(len(self.sizes) - 1, dtype, tuple(shape), layout)

    def _declare(self, value: Tensor) -> View:
        view = self._new(value.dtype, value.shape, value.stride())
        self.sizes[-1] += int(value.storage_offset()) * value.itemsize  # a result can have the layout of a view
        self._buffers[storage_of(value)] = view.buffer
        return view._replace(offset=int(value.storage_offset()))

    def _view(self, node: Any) -> View:
        value = node.meta["val"] if isinstance(node, Node) else node
        layout = tuple(value.shape), value.stride(), value.storage_offset()
        return View(self._buffers[storage_of(value)], value.dtype, *layout)

    def _is_view(self, node: Node) -> bool:
        return {storage_of(value) in self._buffers for value in results_of(node)} == {True}

    def _add(self, step: Step) -> tuple[View, ...]:
        """Add a step, unless the same has been computed before, and return the views of its results."""
        key = step.code, step.reads, tuple(view[1:] for view in step.writes)
        if key not in self._done:
            self._done[key] = step.writes
            self.steps.append(step)
        return self._done[key]

    def _compute(self, node: Node, make: Callable[..., Step]) -> None:
        self._assign(node, make(*map(self._declare, results_of(node))))

    def _assign(self, node: Node, step: Step) -> None:
        """Add a step whose results are the node's."""
        for value, view in zip(results_of(node), self._add(step), strict=True):
            self._buffers[storage_of(value)] = view.buffer

    def _lower(self, node: Node) -> None:
        packet, arguments = _packet(node), node.args
        if node.target in library.FUNCTIONS:
            self._native(node)
        elif packet in (*_ELEMENTWISE, *_FILLS, *_EMPTY):
            _check_size(node.meta["val"].numel() * (packet in SCALAR), MAX_ELEMENTS)
            formula = self._elementwise(node)
            if _is_fused(node):
                self._pending[node] = formula
            else:
                self._compute(node, lambda to: loops.assignment(to, formula))
        elif packet in _REDUCTIONS:
            self._compute(node, functools.partial(self._reduction, node))
        elif packet in (aten.mm, aten.bmm):
            a, b = self._view(arguments[0]), self._view(arguments[1])
            b = b if b.strides[-1] == 1 or b.shape[-1] == 1 else self._contiguous(b)
            _check_size(math.prod(a.shape) * b.shape[-1], MAX_MULTIPLICATIONS)
            self.work += math.prod(a.shape) * b.shape[-1]
            self._compute(node, lambda to: loops.product(to, a, b))
        elif node.target is SOLVE and not node.kwargs and all(user.args[1] == 0 for user in node.users):
            matrix, right = (self._contiguous(self._view(each)) for each in arguments)
            if len(matrix.shape) != len(right.shape) or matrix.shape[:-1] != right.shape[:-1]:
                raise UnsupportedError("a solve that broadcasts")
            _check_size(math.prod(matrix.shape) * (matrix.shape[-1] + right.shape[-1]), MAX_MULTIPLICATIONS)
            self.steps.append(loops.solution(self._declare(node.meta["val"][0]), matrix, right))
        elif packet is aten.cat:
            self._concatenate(node)
        elif packet in (aten.slice_scatter, aten.select_scatter):
            self._replace_part(node, aten.slice if packet is aten.slice_scatter else aten.select)
        elif packet in (aten.gather, aten.scatter) and len(arguments) <= 4 and not node.kwargs.get("reduce"):
            (self._gather if packet is aten.gather else self._scatter)(node)
        elif node.target is aten.arange.start_step and not node.meta["val"].is_floating_point():
            start, _, *rest = arguments
            code = f"for (i64 i = 0; i < {len(node.meta['val'])}; i++) p0[i] = {start} + i * {(*rest, 1)[0]};"
            self._compute(node, lambda to: Step(code, (to,), ()))
        elif packet is not aten._assert_tensor_metadata:  # noqa: SLF001
            raise UnsupportedError(str(node.target))

    def _formula(self, operand: Any, dtype: torch.dtype) -> Formula:
        """The formula of a node or a number, converted to this type."""
        if isinstance(operand, Node):
            text, views = self._pending.get(operand) or Formula("{}", (self._view(operand),))
        elif isinstance(operand, int | float):
            text, views = literal(operand), ()
        else:
            raise UnsupportedError(repr(operand))
        return Formula(f"{C_TYPES[dtype]}({text})", views)

    def _elementwise(self, node: Node) -> Formula:
        packet, dtype = _packet(node), node.meta["val"].dtype
        operands: list[Any] = list(node.args)
        if packet in _FILLS:
            text, operands = "{}", [operands[_FILLS[packet]]]
        elif packet in _EMPTY:
            text, operands = "{}", [0]
        elif packet is aten.copy:
            text, operands = "{}", operands[1:2]
        elif packet is aten.where:
            text = "choose({}, {}, {})"
        elif packet is aten.clamp:
            low, high = (*operands, None, None)[1:3]
            low, high = node.kwargs.get("min", low), node.kwargs.get("max", high)
            text = "{}" if low is None else "maximum({}, {})"
            text = text if high is None else f"minimum({text}, {{}})"
            operands = [each for each in (operands[0], low, high) if each is not None]
        elif packet in COMPARISONS:
            text = COMPARISONS[packet]
            dtype = torch.result_type(*(each.meta["val"] if isinstance(each, Node) else each for each in operands))
        else:
            text = ARITHMETIC[packet]
            if "alpha" in node.kwargs:
                text, operands = text.replace("{})", "{} * {})"), [*operands, node.kwargs["alpha"]]
        if text.count("{}") != len(operands) or node.kwargs.get("rounding_mode"):
            raise UnsupportedError(str(node.target))
        types = [torch.bool if packet is aten.where and not index else dtype for index in range(len(operands))]
        texts, views = zip(*map(self._formula, operands, types), strict=True)
        return Formula(f"{C_TYPES[node.meta['val'].dtype]}({text.format(*texts)})", sum(views, ()))

    def _reduction(self, node: Any, to: View) -> Step:
        source = node.args[0]
        shape, named = source.meta["val"].shape, (*node.args, node.kwargs.get("dim"))[1]
        named = [named] if isinstance(named, int) else named
        reduced = [dim % max(1, len(shape)) for dim in named] if named else range(len(shape))
        kinds = {aten.amax: to.dtype.is_floating_point, aten.any: to.dtype == torch.bool and named != []}
        if not to.is_contiguous() or not kinds.get(_packet(node), True):
            raise UnsupportedError(str(node.target))
        _check_size(math.prod(shape[dim] for dim in reduced if shape), MAX_ELEMENTS)
        kept = tuple(1 if dim in reduced else size for dim, size in enumerate(shape))
        to = to._replace(shape=kept, strides=loops.contiguous_strides(kept))
        return loops.reduction(to, self._formula(source, to.dtype), shape, *_REDUCTIONS[_packet(node)])

    def _contiguous(self, view: View) -> View:
        if view.is_contiguous():
            return view
        to = self._new(view.dtype, view.shape)
        turned = len(view.shape) == 2 and view.strides[0] == 1 and view.dtype.is_floating_point
        return self._add(loops.transposition(to, view) if turned else loops.assignment(to, Formula("{}", (view,))))[0]

    def _concatenate(self, node: Any) -> None:
        to, dim = self._declare(node.meta["val"]), (*node.args, 0)[1]
        for part in map(self._view, node.args[0]):
            self.steps.append(loops.assignment(to._replace(shape=part.shape), Formula("{}", (part,))))
            to = to._replace(offset=to.offset + part.shape[dim] * to.strides[dim])

    def _replace_part(self, node: Any, select: Callable[..., Tensor]) -> None:
        (whole, part, *place), result = node.args, node.meta["val"]
        self.steps.append(loops.assignment(self._declare(result), self._formula(whole, result.dtype)))
        self.steps.append(loops.assignment(self._view(select(result, *place)), self._formula(part, result.dtype)))

    def _gather(self, node: Any) -> None:
        source, index = self._view(node.args[0]), self._view(node.args[2])
        text, start = _indexed(source, node.args[1], index)
        self._compute(node, lambda to: loops.assignment(to, Formula(text, (start, index))))

    def _scatter(self, node: Any) -> None:
        to, (source, dim, positions, values) = self._declare(node.meta["val"]), node.args
        index, formula = self._view(positions), self._formula(values, to.dtype)
        text, start = _indexed(to, dim, index)
        reads = (index, *(view._replace(shape=index.shape) for view in formula.views))
        self.steps.append(loops.assignment(to, self._formula(source, to.dtype)))
        self.steps.append(Step(loops.loops(f"{text} = {formula.text}", index.shape, [start, *reads]), (to,), reads))

    def _native(self, node: Any) -> None:
        """Run an operator's Python function on the trace's tensors, and repeat its copies and its kernel's call."""
        arguments, options = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        with results_of(node)[0].fake_mode, _Copies() as copies, library.recording_kernels() as calls:  # type: ignore[attr-defined]
            results = tree_leaves(library.FUNCTIONS[node.target](*arguments, **options))
        self._alive += [copies.made, results]
        for source, copy in copies.made:
            step = loops.assignment(self._declare(copy), Formula("{}", (self._view(source),)))
            self._buffers[storage_of(copy)] = self._add(step)[0].buffer
        (call,), writes = calls, tuple(map(self._declare, results))
        given = [self._view(each) for each in call.arguments if isinstance(each, Tensor)]
        reads = tuple(view for view in given if view not in writes)
        words = [
            f"p{(*writes, *reads).index(self._view(each))}" if isinstance(each, Tensor) else literal(each)
            for each in call.arguments
        ]
        self.kernels[name := f"{call.kernel}_{C_TYPES[call.dtype]}"] = call._replace(arguments=())
        self.work += _WORK_PER_ELEMENT * math.prod(reads[0].shape)
        self._assign(node, Step(f"invoke({name}, {', '.join(words)}, kernel_threads);", writes, reads))


class _Copies(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is aten.clone.default:
            self.made.append((args[0], result))
        return result


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements a tensor spans, with any gaps between its own."""
    return all(shape) * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))


def _indexed(source: View, dim: int, index: View) -> tuple[str, View]:
    """The text for the element of `source` that an element of `index` names, and the view to count from."""
    if not source.shape or len(index.shape) != len(source.shape):
        raise UnsupportedError("indexing a single number")
    strides = list(source.strides)
    stride, strides[dim] = strides[dim], 0
    text = f"(&{{}})[{stride} * within({{}}, {source.shape[dim]})]"
    return text, source._replace(shape=index.shape, strides=tuple(strides))


def _is_fused(node: Node) -> bool:
    """Whether the node has one user, which reads each of its elements once."""
    if len(node.users) != 1:
        return False
    (user,) = node.users
    if _packet(user) in _ELEMENTWISE:
        return bool(user.meta["val"].numel() == node.meta["val"].numel())
    return _packet(user) in _REDUCTIONS


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise UnsupportedError("a tensor is large")


def _check_types(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        for value in results_of(node):
            plain = value.is_cpu and value.layout == torch.strided and value.dtype in C_TYPES and not value.is_neg()
            if not plain or not (value.numel() or node.target in library.FUNCTIONS):
                raise UnsupportedError(f"a tensor of {value.dtype} and shape {tuple(value.shape)}")
