"""Predictions for many held-out tasks, a chunk at a time, so that memory does not grow with their number."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from fewstep.data.episode import Episode, checked, shapes_of, tensors_in
from fewstep.engine.eager import has_hooks
from fewstep.engine.mapper import Mapper
from fewstep.engine.native.library import available
from fewstep.engine.program import runs_directly
from fewstep.engine.tracing import modes
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch

T = TypeVar("T")

CHUNK_TASKS = 25  # fewer in all do not pay for a trace
CHUNK_BYTES = 2**26


class _NotTracedError(Exception):
    pass


def predictions(
    learner: Learner, tasks: Iterable[Episode], predict: Callable[[Sequence[Episode], Batch], list[T]], fast: bool
) -> Iterator[T]:
    """Yield `predict`'s result for each task. Tasks run together only if a trace shows that they share no state."""
    mapper, native = None, False

    def traced(*arguments: Any) -> list[Any]:
        if mapper is None or (results := mapper(*arguments)) is None:
            raise _NotTracedError
        return results

    for chunk, full in _chunks(learner, tasks):
        if mapper is None and full and fast and not has_hooks(learner) and not learner.is_overridden("adapt"):
            mapper, native = Mapper(learner), runs_directly(learner) and available()
        mixed, results = len(set(map(shapes_of, chunk))) > 1, None
        if mapper is not None and mapper.failure is None and not mixed:
            with contextlib.suppress(_NotTracedError):
                results = predict(chunk, Batch(len(chunk), mapper=traced))
        if results is None:
            # Tasks of several shapes are not traced, and still get the kernels.
            with modes(half=False, fast_layers=native and mixed, fusing=False):
                results = [predict([episode], Batch(1))[0] for episode in chunk]
        yield from results


def _chunks(learner: Learner, tasks: Iterable[Episode]) -> Iterator[tuple[list[Episode], bool]]:
    """Group the tasks on the learner's device, and say for each group whether it is full."""
    device = next(learner.parameters()).device
    copied = sum(weight.nbytes for weight in learner.parameters() if weight.requires_grad)
    budget, threads = (CHUNK_BYTES, torch.get_num_threads()) if device.type == "cpu" else (16 * CHUNK_BYTES, 1)
    chunk, size = [], 0
    for task in tasks:
        chunk.append(checked(task).to(device))
        size += copied + sum(tensor.nbytes for tensor in tensors_in(chunk[-1]))
        if len(chunk) >= CHUNK_TASKS or (size >= budget and len(chunk) % threads == 0):
            yield chunk, True
            chunk, size = [], 0
    if chunk:
        yield chunk, False
