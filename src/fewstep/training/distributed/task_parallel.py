"""Dividing one update's tasks among the processes, and summing their gradients."""

import logging
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.engine.eager import trainable
from fewstep.engine.engine import Engine
from fewstep.engine.tracing import modes
from fewstep.errors import option
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.learners.classical import Classical
from fewstep.randomness import Stream
from fewstep.training.distributed.buffers import BufferMerge, copy_buffers_from, other_buffers, run_sequentially
from fewstep.training.distributed.example_parallel import ExampleParallel
from fewstep.training.distributed.process_group import ProcessGroup

log = logging.getLogger("fewstep")


class TaskParallel:
    """Gives each process some whole tasks. If classical training has too few, it divides their examples."""

    def __init__(self, processes: ProcessGroup, learner: Learner, engine: Engine, batch_size: int) -> None:
        self._processes = processes
        self._learner = learner
        self._engine = engine
        self._batch_size = batch_size
        self._path_agreed = False
        self._taking_turns = False
        self._split = None
        if (
            isinstance(learner, Classical)
            and type(learner).meta_loss is Classical.meta_loss
            and batch_size < processes.size
        ):
            self._split = ExampleParallel(processes, learner)
        elif batch_size < processes.size and processes.is_main:
            idle = processes.size - batch_size
            log.warning(
                "%d of the %d processes have no task to train on. Raise %s.", idle, processes.size, option("batch_size")
            )

    def tasks(self) -> range:
        """The indices in the batch of the tasks that this process works on."""
        return range(self._batch_size) if self._splitting() else self._processes.share(self._batch_size)

    def results(self, episodes: Sequence[Episode], streams: Sequence[Stream]) -> list[Sequence[Tensor]]:
        """Return the whole batch's [loss, *gradients]. They and the buffers end up the same in every process."""
        batch = Batch(self._batch_size, streams, self._processes.all_reduce)
        if split := self._splitting():
            self._engine.path = "plain"
            with modes(self._engine.half, fast_layers=False):
                results = batch.each(split.result, [(episode,) for episode in episodes])
            return [self._processes.all_reduce(self._summed(results))]
        sums = self._of_whole_tasks(episodes, batch)
        if not self._path_agreed:
            self._agree_on_path()
        return [sums]

    def _of_whole_tasks(self, episodes: Sequence[Episode], batch: Batch) -> Sequence[Tensor]:
        processes, learner = self._processes, self._learner

        def compute() -> list[Tensor]:
            return self._summed(self._engine.results(episodes, batch))

        if learner.tasks_interact:  # it sums its own state, and its model keeps the buffers of the first task
            own = compute()
            if other_buffers(learner.model):
                copy_buffers_from(0, processes, learner.model)
            return processes.all_reduce(own)
        if not self._taking_turns:
            buffers = BufferMerge(processes, learner)
            own = compute()
            if not buffers.others_changed():
                sums = list(processes.all_reduce([*own, *buffers.outgoing()]))
                buffers.merge(sums[len(own) :])
                return sums[: len(own)]
            buffers.undo()
            for stream in batch.streams:
                stream.rewind()
            self._taking_turns = True
            if processes.is_main:
                log.warning(
                    "Each task writes to a buffer that the next may read, as spectral norm does. To give one process's "
                    "result the processes take turns, which is no faster than one."
                )
        return processes.all_reduce(run_sequentially(processes, learner, compute))

    def _splitting(self) -> ExampleParallel | None:
        return None if self._engine.path == "compiled" else self._split

    def _summed(self, results: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """Sum in dtypes that depend only on the weights, since a process with no task must send the same dtypes."""
        weights = trainable(self._learner)
        loss = weights[0].new_zeros((), dtype=torch.promote_types(weights[0].dtype, torch.float32))
        sums = [loss, *map(torch.zeros_like, weights)]
        for result in results:
            with torch.no_grad():
                torch._foreach_add_(sums, list(result))
        return sums

    def _agree_on_path(self) -> None:
        """Choose a path that every process can take, since a run records one path and keeps to it."""
        paths = self._processes.gather(self._engine.path)
        if "plain" in paths and self._engine.path == "compiled" and self._processes.is_main:
            log.warning("Taking the plain path, which is slower, because process %d must.", paths.index("plain"))
        self._engine.path = "plain" if "plain" in paths else paths[0]
        self._path_agreed = True
