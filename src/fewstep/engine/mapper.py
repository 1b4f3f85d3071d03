"""A fast `Batch.each`: a learner's method is traced once, and then run for many tasks on threads or batched."""

import itertools
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from fewstep.engine.backends import Runnable, direct, on_threads
from fewstep.engine.batching import Plan, batchable, plan
from fewstep.engine.errors import CannotCompileError
from fewstep.engine.graphs import draws, inputs_of, outputs_of, writes_inputs
from fewstep.engine.guard import Guard
from fewstep.engine.native import memory
from fewstep.engine.program import runs_directly
from fewstep.engine.tracing import AnyStep, Trace, cause, quietly, trace
from fewstep.learners.base import Learner
from fewstep.learners.batch import TaskArguments
from fewstep.randomness import Stream

log = logging.getLogger("fewstep")

MAX_TRACES = 64


@dataclass
class _Mapped:
    """A traced method, ready to run for one task (`single`) or under `vmap` (`batchable`)."""

    trace: Trace
    single: Runnable
    plan: Plan
    draws: bool
    unchanged: dict[int, int]  # for each output that is just one of the inputs, the index of that input
    batchable: Runnable | None = None


class Mapper:
    """Applies a learner's method to many tasks through one trace.

    It returns None for tasks of several shapes, and for a method that cannot be traced, whose reason it keeps as
    `failure`. Nothing goes through Inductor, so there is no wait. An integer argument is the inner step's number.
    """

    def __init__(self, learner: Learner, half: bool = False, chunk_size: int | None = None) -> None:
        self.failure: CannotCompileError | None = None
        self.new_step = True  # set it before each outer step, which makes many calls
        self._learner, self._half, self._chunk_size = learner, half, chunk_size
        weakref.finalize(self, memory.release)
        self._guard = Guard[_Mapped | None](learner)

    def __call__(
        self, function: Callable[..., Any], rows: TaskArguments, streams: Sequence[Stream]
    ) -> list[Any] | None:
        flat = [tree_flatten([None if type(value) is int else value for value in row]) for row in rows]
        shapes = {tuple((v.shape, v.dtype) if isinstance(v, Tensor) else v for v in leaves) for leaves, _ in flat}
        keys = {_structure(row) for row in rows}
        if self.failure or len(shapes) > 1 or len(keys) > 1:
            return None
        self._guard.check(self.new_step)
        self.new_step = False
        tensors = self._guard.tensors
        if (mapped := self._find((function, *shapes, *keys, len(rows)), function, rows)) is None:
            return None
        if mapped.draws and not streams:
            self.failure = CannotCompileError("the tasks draw from one random stream, in their order")
            return None
        inputs = [[leaf for leaf in leaves if isinstance(leaf, Tensor)] for leaves, _ in flat]
        results = self._batched(mapped, tensors, inputs) if mapped.plan.width > 1 else None
        if results is None:
            tasks = itertools.zip_longest(streams, inputs)
            results = list(on_threads(lambda t: mapped.single(t[0], *tensors, *t[1]), tasks, mapped.plan.workers))
        return [mapped.trace.result(result) for result in results]

    def _find(self, key: Hashable, function: Callable[..., Any], rows: TaskArguments) -> _Mapped | None:
        steps, known = tuple(value for value in rows[0] if type(value) is int), self._guard.traced
        for name in dict.fromkeys([(key, ()), (key, steps)]):  # first for every step, and then for this one
            if name not in known and len(known) < MAX_TRACES and self._guard.is_settled():
                row = rows[0] if name[1] else [AnyStep() if type(value) is int else value for value in rows[0]]
                try:
                    with self._guard.tracing():
                        traced = trace(self._learner, function, row, self._half)
                    self._guard.keep(name, self._prepare(traced, len(rows)))
                except CannotCompileError as error:
                    self._guard.keep(name, None)
                    self.failure = error if name[1] == steps else None
            if (mapped := known.get(name)) is not None:
                return mapped
        return None

    def _prepare(self, traced: Trace, tasks: int) -> _Mapped:
        if writes_inputs(traced.graph, len(self._guard.tensors)):
            raise CannotCompileError("a step writes to a buffer that the tasks would share")
        device = next(self._learner.parameters()).device
        chosen = plan([traced.graph], tasks, device, runs_directly(self._learner), self._chunk_size)
        inputs = {node: index for index, node in enumerate(inputs_of(traced.graph))}
        unchanged = {index: inputs[node] for index, node in enumerate(outputs_of(traced.graph)) if node in inputs}
        return _Mapped(traced, direct(traced.graph), chosen, draws(traced.graph), unchanged)

    def _batched(
        self, mapped: _Mapped, tensors: list[Tensor], inputs: list[list[Tensor]]
    ) -> list[Sequence[Tensor]] | None:
        results: list[Sequence[Tensor]] = []
        try:
            with quietly(), torch.no_grad():
                mapped.batchable = mapped.batchable or direct(batchable(mapped.trace.graph), for_vmap=True)
                for start in range(0, len(inputs), mapped.plan.width):
                    columns = list(zip(*inputs[start : start + mapped.plan.width], strict=True))
                    # What every task shares, such as a frozen weight, is not copied.
                    dims = [None if all(each is column[0] for each in column) else 0 for column in columns]
                    given = [c[0] if dim is None else torch.stack(c) for c, dim in zip(columns, dims, strict=True)]
                    outputs = torch.vmap(mapped.batchable, (None,) * (1 + len(tensors)) + (*dims,))(
                        None, *tensors, *given
                    )
                    results += zip(*(output.unbind() for output in outputs), strict=True)
        except (RuntimeError, ValueError) as error:  # an operator with no batching rule, or too little memory
            log.warning("Computing the tasks one by one, which is slower, because batching failed: %s.", cause(error))
            mapped.plan = Plan()
            return None
        # `vmap` returns a view for each task. A frozen weight must stay one object, or the next call would stack it.
        return [
            [given[mapped.unchanged[index]] if index in mapped.unchanged else t for index, t in enumerate(result)]
            for result, given in zip(results, (tensors + own for own in inputs), strict=True)
        ]


def _structure(value: object) -> Hashable:
    """The nesting and the keys of a task's arguments. Tasks can share a trace only if these are in the same order."""
    if isinstance(value, dict):
        return tuple(value), tuple(_structure(part) for part in value.values() if not isinstance(part, Tensor))
    return tuple(map(_structure, value)) if isinstance(value, tuple | list) else None
