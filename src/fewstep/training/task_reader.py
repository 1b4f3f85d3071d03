"""Drawing batches from any iterable of episodes, and returning to the same position after a restart."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fewstep.data.class_tasks import ClassTasks
from fewstep.data.episode import Episode
from fewstep.data.images.device_pool import DevicePool
from fewstep.data.images.image_pool import ImagePool
from fewstep.data.loaders import read_stream, stream_of, unstacked
from fewstep.data.stream import TaskStream
from fewstep.errors import FewstepError
from fewstep.training.fingerprints import Fingerprint, of_dataset, of_tasks

SAMPLED_TASKS = 4  # how many of a stream's tasks enter its fingerprint


class TaskReader:
    """Goes through the tasks, and starts again whenever they end. `position` counts the tasks drawn."""

    def __init__(self, tasks: Iterable[Any], as_episode: Callable[[object], Episode], device: torch.device) -> None:
        if isinstance(tasks, Episode) or not (isinstance(tasks, Iterable) or hasattr(tasks, "__getitem__")):
            raise FewstepError(
                f"tasks must be an iterable of episodes, such as a list, not one {type(tasks).__name__}."
            )
        self._stream = stream_of(tasks)  # on the CPU, because images round differently when a GPU augments them
        self._tasks = tasks if device.type == "cpu" else drawn_on(device, tasks)
        self._as_episode = as_episode
        self._episodes = self._repeated({}) if self._stream is None else read_stream(self._tasks)
        self.position = 0
        self._passes = 0
        self._generator = ""  # the state of PyTorch's generator at the start of this pass
        self._first_generator = ""  # its state at the start of the first pass
        self._first: Any = None  # the first task of all

    def draw(self, count: int) -> list[Episode]:
        """Return the next `count` tasks."""
        batch = [self._as_episode(episode) for episode in itertools.islice(self._episodes, count)]
        if len(batch) < count:
            raise FewstepError(
                f"The tasks ran out after {self.position + len(batch)} episodes. "
                "Pass a list, which is gone through repeatedly, or a generator that does not end."
            )
        self.position += count
        return batch

    def draw_part(self, count: int, part: range) -> list[Episode]:
        """Advance by `count` tasks, and return those at the indices in `part`. A stream builds no others.

        A reader is used either with this method or with `draw`, never with both.
        """
        if not isinstance(self._tasks, TaskStream):
            return self.draw(count)[part.start : part.stop]
        start, self.position = self.position, self.position + count
        return [self._as_episode(self._tasks.task_at(start + index)) for index in part]

    def first(self) -> Episode:
        """Return the first task, without changing what is drawn next."""
        if self._stream is not None:
            return self._as_episode(self._stream.task_at(0))
        if self._first is None:
            self._episodes = itertools.chain(self.draw(1), self._episodes)
            self.position -= 1
        return self._as_episode(self._first)

    def fingerprint(self) -> Fingerprint:
        """Summarise all of a list, a stream's data and first tasks, or otherwise whatever can be seen cheaply."""
        if self._stream is not None:
            return [*of_tasks(itertools.islice(self._stream, SAMPLED_TASKS)), *self._stream.totals()]
        if isinstance(self._tasks, list | tuple):
            return of_tasks(map(self._as_episode, unstacked(self._tasks)))
        source: Any = self._tasks.dataset if isinstance(self._tasks, DataLoader) else self._tasks
        length = len(source) if isinstance(source, Sized) else None
        is_indexed = length and source is not self._tasks and not isinstance(source, IterableDataset)
        return [length, *of_tasks([self.first()]), *(of_dataset(source) if is_indexed else ())]

    def state_dict(self) -> dict[str, Any]:
        generators = {"generator": self._generator, "first_generator": self._first_generator}
        return {"position": self.position, "passes": self._passes, **generators}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to the saved position. A stream jumps there. Any other iterable is replayed, so it must be seeded."""
        position = state["position"]
        if self._stream is not None:
            self._episodes, self.position = read_stream(self._tasks, position), position
            return
        generators = {1: state.get("first_generator", ""), state["passes"]: state["generator"]}
        self._episodes, self.position, self._passes = self._repeated(generators), 0, 0
        self._first = None
        while self.position < position:
            self.draw(1)

    def _repeated(self, generators: Mapping[int, str]) -> Iterator[Episode]:
        """Yield the tasks pass after pass. `generators` gives PyTorch's random state at the start of some passes."""
        empty = False
        while not empty:
            empty = True
            self._passes += 1
            # A DataLoader shuffles each pass with the global generator, which dropout has also been drawing on.
            if saved := generators.get(self._passes):
                torch.set_rng_state(torch.frombuffer(bytearray.fromhex(saved), dtype=torch.uint8))
            if not isinstance(self._tasks, list | tuple):
                self._generator = torch.get_rng_state().numpy().tobytes().hex()
                self._first_generator = self._generator if self._passes == 1 else self._first_generator
            for episode in unstacked(self._tasks):
                empty, self._first = False, episode if self._first is None else self._first
                yield episode


def drawn_on(device: torch.device, tasks: Iterable[Any]) -> Iterable[Any]:
    """Make a stream of images gather and augment its pixels on `device`. Other tasks are returned unchanged."""
    if not isinstance(tasks, ClassTasks) or type(tasks.pool) is not ImagePool:
        return tasks
    moved = copy.copy(tasks)
    moved.pool = DevicePool(**vars(tasks.pool), device=device)
    return moved
