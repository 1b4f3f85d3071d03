"""Writing, building and calling the C++ function that computes a lowered graph for several tasks."""

import ctypes
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewstep.engine.codegen.formulas import C_TYPES
from fewstep.engine.codegen.loops import Step, View
from fewstep.engine.codegen.lowering import Lowered
from fewstep.engine.native import library
from fewstep.engine.native.memory import new_tensor
from fewstep.errors import FewstepError

_ALIGNMENT = 64
_WORK_FOR_A_THREAD = 2**21  # multiplications. Less is done sooner than another thread can join in

_is_cpu = operator.attrgetter("is_cpu")


def build(graphs: Sequence[Lowered], shared: int, width: int, summed: bool) -> list["Function"]:
    """Compile graphs for `width` tasks. Their first `shared` inputs are the same for all, and the rest are stacked.

    The tasks' outputs are stacked too, unless they are `summed`. One task's tensors have no dimension for that.
    """
    steps: dict[str, str] = {}
    summed = summed and width > 1
    entries = [_entry(f"run{index}", graph, shared, width, summed, steps) for index, graph in enumerate(graphs)]
    kernels = {name: call for graph in graphs for name, call in graph.kernels.items()}
    lines = ['#include "generated.h"', *(f"POINTER {name};" for name in kernels)]
    lines += [f"STEP {name}{step}" for step, name in steps.items()]
    built = library.build("generated", "\n".join([*lines, *(entry.source for entry in entries), ""]), torch.float32)
    for name, call in kernels.items():
        kernel = library.load(call.source, call.dtype)[call.kernel]
        ctypes.c_void_p.in_dll(built, name).value = ctypes.cast(kernel, ctypes.c_void_p).value
    return [
        Function(built[f"run{index}"], graph, entry, shared, width, summed)
        for index, (graph, entry) in enumerate(zip(graphs, entries, strict=True))
    ]


class _Entry(NamedTuple):
    source: str
    sum_bytes: int  # of memory, for the outputs that it adds up
    thread_bytes: int


class Function:
    """Calls a generated function. It takes the graph's inputs, and returns its outputs."""

    def __init__(self, function: Any, graph: Lowered, entry: _Entry, shared: int, width: int, summed: bool) -> None:
        self._function, self._constants = function, graph.constants
        self._inputs = [_layout(view, 1 if index < shared else width) for index, view in enumerate(graph.inputs)]
        self._strides = [strides for _, strides, _ in self._inputs]
        self._parts = max(1, min(width, width * graph.work // _WORK_FOR_A_THREAD, torch.get_num_threads()))
        memory = (entry.sum_bytes + self._parts * entry.thread_bytes,), (1,), torch.uint8
        self._new = [*(_layout(view, 1 if summed else width) for view in graph.outputs), memory]
        self._table = ctypes.c_void_p * (len(graph.inputs) + len(graph.constants) + len(self._new))

    def __call__(self, *given: Tensor) -> list[Tensor]:
        if not all(map(_is_cpu, given)):
            raise FewstepError("An episode is on another device than the model, which is on the CPU. Move it there.")
        inputs: Sequence[Tensor] = given
        if list(map(Tensor.stride, given)) != self._strides:
            pairs = zip(given, self._inputs, strict=True)
            inputs = [x if x.stride() == layout[1] else new_tensor(*layout).copy_(x) for x, layout in pairs]
        new = list(itertools.starmap(new_tensor, self._new))
        table = self._table(*map(Tensor.data_ptr, (*inputs, *self._constants, *new)))
        if self._function(table, self._parts, torch.get_num_threads()):
            raise IndexError("An index is out of range. Is there a label for which the model has no output?")
        return new[:-1]


def _layout(view: View, width: int) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The shape, strides and type of this many tensors like `view`, stacked if there are several."""
    if width == 1:
        return view.shape, view.strides, view.dtype
    return (width, *view.shape), (math.prod(view.shape), *view.strides), view.dtype


def _entry(name: str, graph: Lowered, shared: int, width: int, summed: bool, steps: dict[str, str]) -> _Entry:
    """Write the function for one graph, and add what it calls to `steps`.

    Its arguments are the addresses of the tensors and of its memory, the threads for the tasks, and all threads.
    """
    first_output = len(graph.inputs) + len(graph.constants)
    given = first_output + len(graph.outputs)
    offsets, size = _allocate(graph.steps, graph.sizes, given)
    places = {buffer: f"memory + {offset}" for buffer, offset in offsets.items()}
    for buffer in range(given):
        stacked = shared <= buffer < len(graph.inputs) or buffer >= first_output
        places[buffer] = f"tensors[{buffer}] + task * {graph.sizes[buffer] * stacked}"
    sums, total = [], 0
    for view in graph.outputs if summed else ():
        stride, kind = _aligned(graph.sizes[view.buffer]), C_TYPES[view.dtype]
        start, total = f"tensors[{given}] + {total}", total + width * stride
        places[view.buffer] = f"{start} + task * {stride}"
        sums.append(f"add_up<{kind}, {math.prod(view.shape)}, {width}>(tensors[{view.buffer}], {start}, {stride});")
    calls = []
    for step in graph.steps:
        views = [*step.writes, *step.reads]
        parameters = ", ".join(f"{C_TYPES[view.dtype]}* __restrict p{n}" for n, view in enumerate(views))
        function = steps.setdefault(f"({parameters}) {{ {step.code} }}", f"step{len(steps)}")
        pointers = ", ".join(f"({C_TYPES[view.dtype]}*)({places[view.buffer]}) + {view.offset}" for view in views)
        calls.append(f"{function}({pointers});")
    lines = [
        f"ENTRY {name}(char** tensors, int parts, int threads) {{",
        f"int failed = each_task({width}, parts, threads, [=](i64 part, i64 task) {{",
        f"char* memory = tensors[{given}] + {total} + part * {size};",
        *calls,
        "});",
        *sums,
        "return failed;",
        "}",
    ]
    return _Entry("\n".join(lines), total, size)


def _allocate(steps: Sequence[Step], sizes: Sequence[int], given: int) -> tuple[dict[int, int], int]:
    """Place all but the first `given` buffers, and reuse each place as soon as it is free, while it is in cache."""
    last = {view.buffer: index for index, step in enumerate(steps) for view in (*step.writes, *step.reads)}
    offsets: dict[int, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    end = 0
    for index, step in enumerate(steps):
        buffers = sorted({view.buffer for view in (*step.writes, *step.reads) if view.buffer >= given})
        for buffer in (buffer for buffer in buffers if buffer not in offsets):
            if not free[size := _aligned(sizes[buffer])]:
                free[size].append(end)
                end += size
            offsets[buffer] = free[size].pop()
        for buffer in (buffer for buffer in buffers if last[buffer] == index):
            free[_aligned(sizes[buffer])].append(offsets[buffer])
    return offsets, end


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
