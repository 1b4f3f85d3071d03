"""Reading tasks from a DataLoader, which stacks several into one item unless its batch size is None."""

import functools
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, default_collate, default_convert
from torch.utils.data._utils.collate import default_collate_fn_map

from fewstep.data.episode import Episode, Stacked, map_tensors, take_examples, tensors_in
from fewstep.data.stream import ENDLESS, TaskStream
from fewstep.errors import FewstepError


def unstacked(tasks: Iterable[Any]) -> Iterator[Any]:
    """Yield the tasks one by one. A loader with its own `collate_fn` is assumed to build one task with it."""
    stacking = isinstance(tasks, DataLoader) and tasks.batch_sampler is not None and tasks.collate_fn is default_collate
    for item in tasks:
        if isinstance(item, Stacked) or (stacking and _has_episode_parts(item)):
            yield from (take_examples(Episode(*item), index) for index in range(len(item[1])))
        else:
            yield item


def is_endless(tasks: object) -> bool:
    """Whether `tasks` is a task stream, or a DataLoader that goes through the whole of one."""
    if not isinstance(tasks, DataLoader) or not isinstance(tasks.dataset, TaskStream):
        return isinstance(tasks, TaskStream)
    if isinstance(tasks.sampler, RandomSampler):
        raise FewstepError("A task stream is endless and already random. Give its DataLoader shuffle=False.")
    has_own_batch_sampler = tasks.batch_size is None and tasks.batch_sampler is not None
    return type(tasks.sampler) is SequentialSampler and not has_own_batch_sampler


def stream_of(tasks: object) -> TaskStream | None:
    """Return `tasks` if it is a stream, or the stream whose tasks this DataLoader yields unchanged and in order."""
    if not is_endless(tasks):
        return None
    if type(tasks) is DataLoader and tasks.collate_fn in (default_collate, default_convert):
        tasks = tasks.dataset
    return tasks if isinstance(tasks, TaskStream) else None


def read_stream(tasks: Any, start: int = 0) -> Iterator[Episode]:
    """Iterate over `stream_of(tasks)` from task `start`, with the workers of its DataLoader if it has one."""
    if isinstance(tasks, TaskStream):
        return tasks.starting_at(start)
    if not tasks.num_workers:
        return read_stream(tasks.dataset, start)
    kept = ("batch_size", "num_workers", "collate_fn", "timeout", "multiprocessing_context", "prefetch_factor")
    loader = DataLoader(
        tasks.dataset,
        sampler=range(start, ENDLESS),
        generator=torch.Generator(),  # otherwise it draws from the global one, and changes dropout's masks
        worker_init_fn=functools.partial(_start_worker, tasks.worker_init_fn),
        **{name: getattr(tasks, name) for name in kept},
    )
    # A tensor from a worker keeps a file open, and hundreds of validation tasks may be held at once.
    return (map_tensors(Tensor.clone, episode) for episode in unstacked(loader))


def _start_worker(initialize: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, the trainer still has an update to finish
    if initialize is not None:
        initialize(worker)


def _has_episode_parts(item: object) -> bool:
    return (
        isinstance(item, tuple | list)
        and len(item) == 4
        and all(isinstance(part, Tensor) for part in (item[1], item[3], *tensors_in(item)))
    )


def _collate(episodes: Sequence[Episode], **_: object) -> Stacked:
    return Stacked(*map_tensors(lambda *tensors: default_collate(list(tensors)), *episodes))


# Make `default_collate` mark a stack of episodes, so that it is recognised even behind `iter` or `itertools.cycle`.
default_collate_fn_map[Episode] = _collate
