"""Predictions for many held-out tasks, a chunk at a time, so that memory does not grow with their number."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fewstep.data.episode import Episode, checked
from fewstep.engine.compiling import runs_directly
from fewstep.engine.mapping import Mapper
from fewstep.engine.native.library import available
from fewstep.engine.plain import is_watched
from fewstep.engine.tracing import modes
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch

Predict = Callable[[Sequence[Episode], Batch], list[list[Tensor]]]

CHUNK_TASKS = 25  # fewer in all do not pay for a trace
CHUNK_BYTES = 2**26


def predictions(
    learner: Learner, tasks: Iterable[Episode], predict: Predict, fast: bool
) -> Iterator[tuple[Episode, list[Tensor]]]:
    mapper, native = None, False
    for chunk, full in _chunks(learner, tasks):
        if mapper is None and full and fast and not is_watched(learner):
            mapper, native = Mapper(learner), runs_directly(learner) and available()
        # Tasks of several shapes are not traced, and still get the kernels.
        mixed = native and len({tuple(tensor.shape for tensor in episode) for episode in chunk}) > 1
        with modes(half=False, forms=True, fusing=False) if mixed else contextlib.nullcontext():
            results = predict(chunk, Batch(len(chunk), mapper=None if mixed else mapper))
        yield from zip(chunk, results, strict=True)


def _chunks(learner: Learner, tasks: Iterable[Episode]) -> Iterator[tuple[list[Episode], bool]]:
    device = next(learner.parameters()).device
    copied = sum(weight.nbytes for weight in learner.parameters() if weight.requires_grad)
    budget, threads = (CHUNK_BYTES, torch.get_num_threads()) if device.type == "cpu" else (16 * CHUNK_BYTES, 1)
    chunk, size = [], 0
    for task in tasks:
        chunk.append(checked(task).to(device))
        size += copied + sum(tensor.nbytes for tensor in chunk[-1])
        if len(chunk) >= CHUNK_TASKS or (size >= budget and len(chunk) % threads == 0):
            yield chunk, True
            chunk, size = [], 0
    if chunk:
        yield chunk, False
