"""The steps of a generated function, and the C++ loops that each of them is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fewstep.engine.codegen.formulas import C_TYPES


class View(NamedTuple):
    """A tensor in one of the function's buffers. The strides and the offset count elements."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def broadcast(self, shape: Sequence[int]) -> "View":
        own = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=tuple(shape), strides=(0,) * (len(shape) - len(own)) + tuple(own))

    def is_contiguous(self) -> bool:
        pairs = zip(self.strides, contiguous_strides(self.shape), self.shape, strict=True)
        return all(stride == wanted or size == 1 for stride, wanted, size in pairs)


class Formula(NamedTuple):
    """A C++ expression for one element. Each {} in it stands for the element of the next view."""

    text: str
    views: tuple[View, ...] = ()


class Step(NamedTuple):
    """C++ statements on the pointers p0, p1, …, which point to the views that it writes and then those it reads."""

    code: str
    writes: tuple[View, ...]
    reads: tuple[View, ...]


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))


def loops(statement: str, shape: Sequence[int], views: Sequence[View]) -> str:
    """Repeat a statement for each element. Each {} in it stands for the element of the next view."""
    strides = [view.broadcast(shape).strides for view in views]
    # Each dimension is its size and the views' strides. They are sorted to walk through memory, and joined if they can.
    given = [(size, [each[dim] for each in strides]) for dim, size in enumerate(shape) if size > 1]
    leader = next((index for index in range(len(views)) if all(steps[index] for _, steps in given)), 0)
    dims: list[tuple[int, list[int]]] = []
    for size, steps in sorted(given, key=lambda dim: -dim[1][leader]):
        joins = dims and dims[-1][1] == [size * step for step in steps]
        dims.append((size * dims.pop()[0] if joins else size, steps))
    places = [" + ".join(f"i{n} * {steps[index]}" for n, (_, steps) in enumerate(dims)) for index in range(len(views))]
    heads = [f"for (i64 i{n} = 0; i{n} < {size}; i{n}++) " for n, (size, _) in enumerate(dims)]
    return "".join(heads) + statement.format(*(f"p{index}[{place or 0}]" for index, place in enumerate(places))) + ";"


def assignment(to: View, formula: Formula) -> Step:
    return Step(loops("{} = " + formula.text, to.shape, [to, *formula.views]), (to,), formula.views)


def reduction(to: View, formula: Formula, shape: Sequence[int], start: str, combine: str) -> Step:
    """Combine the formula's elements along the dimensions in which `to` has the size 1."""
    code = f"std::fill_n(p0, {math.prod(to.shape)}, {start}); "
    code += loops(f"{combine}({{}}, {formula.text})", shape, [to, *formula.views])
    return Step(code, (to,), formula.views)


def product(to: View, a: View, b: View) -> Step:
    """Multiply matrices, or stacks of them. `to` and the rows of `b` are contiguous."""
    (*stack, rows, depth), columns = a.shape, b.shape[-1]
    sizes = ", ".join(map(str, (C_TYPES[to.dtype], rows, depth, columns, *a.strides[-2:], b.strides[-2])))
    pointers = ", ".join(f"p{n} + i * {view.strides[0] if stack else 0}" for n, view in enumerate((to, a, b)))
    return Step(f"for (i64 i = 0; i < {math.prod(stack)}; i++) Fixed<{sizes}>::run({pointers});", (to,), (a, b))


def solution(to: View, matrix: View, right: View) -> Step:
    """Solve a linear system, or a stack of them. `matrix` and `right` are contiguous."""
    *stack, rows, columns = right.shape
    sizes = ", ".join(map(str, (C_TYPES[to.dtype], rows, columns, *to.strides[-2:])))
    pointers = f"p0 + i * {rows * columns}, p1 + i * {rows * rows}, p2 + i * {rows * columns}"
    return Step(f"for (i64 i = 0; i < {math.prod(stack)}; i++) solve<{sizes}>({pointers});", (to,), (matrix, right))


def transposition(to: View, matrix: View) -> Step:
    """Copy a matrix whose columns are contiguous."""
    rows, columns = matrix.shape
    return Step(f"transpose(p1, {columns}, {rows}, {matrix.strides[1]}, p0, {columns});", (to,), (matrix,))
