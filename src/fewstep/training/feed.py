"""Drawing batches from any iterable of episodes, and finding the same place again after a restart."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fewstep.data.episode import Episode, checked
from fewstep.data.loaders import unstacked
from fewstep.data.stream import TaskStream
from fewstep.errors import FewstepError
from fewstep.training.identity import Numbers, of_dataset, of_tasks

SAMPLED = 4  # tasks of a stream by which it is known again


class Feed:
    """Goes through the tasks, and through them again whenever they end. `position` counts those drawn."""

    def __init__(self, tasks: Iterable[Any], as_episode: Callable[[object], Episode] = checked) -> None:
        if isinstance(tasks, Episode) or not (isinstance(tasks, Iterable) or hasattr(tasks, "__getitem__")):
            raise FewstepError(
                f"tasks must be an iterable of episodes, such as a list, not one {type(tasks).__name__}."
            )
        self._tasks = tasks
        self._as_episode = as_episode
        self._episodes = self._endless({})
        self.position = 0
        self._passes = 0
        self._generator = ""  # the state of PyTorch's at the start of this pass
        self._first_generator = ""  # and of the first pass
        self._first: Any = None  # of all the tasks

    def draw(self, count: int) -> list[Episode]:
        batch = [self._as_episode(episode) for episode in itertools.islice(self._episodes, count)]
        if len(batch) < count:
            raise FewstepError(
                f"The tasks ran out after {self.position + len(batch)} episodes. "
                "Pass a list, which is gone through repeatedly, or a generator that does not end."
            )
        self.position += count
        return batch

    def draw_share(self, count: int, share: range) -> list[Episode]:
        """Those at `share` among the next `count`, for use in the place of `draw`. Our own streams make no others."""
        if not isinstance(self._tasks, TaskStream):
            return self.draw(count)[share.start : share.stop]
        start, self.position = self.position, self.position + count
        return [self._as_episode(self._tasks.task_at(start + place)) for place in share]

    def first(self) -> Episode:
        """Looking at it does not change what is drawn."""
        if isinstance(self._tasks, TaskStream):
            return self._as_episode(self._tasks.task_at(0))
        if self._first is None:
            self._episodes = itertools.chain(self.draw(1), self._episodes)
            self.position -= 1
        return self._as_episode(self._first)

    def identity(self) -> Numbers:
        """Of a list whole, of a stream's data and first tasks, and otherwise of the first task and what else shows."""
        if isinstance(self._tasks, TaskStream):
            return [*of_tasks(itertools.islice(self._tasks, SAMPLED)), *self._tasks.totals()]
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
        """Our own streams jump to the place. Any other iterable is replayed, which finds it if it is seeded."""
        position = state["position"]
        if isinstance(self._tasks, TaskStream):
            self._episodes, self.position = self._tasks.starting_at(position), position
            self._passes, self._generator = state["passes"], state["generator"]
            return
        generators = {1: state.get("first_generator", ""), state["passes"]: state["generator"]}
        self._episodes, self.position, self._passes = self._endless(generators), 0, 0
        self._first = None
        while self.position < position:
            self.draw(1)

    def _endless(self, generators: Mapping[int, str]) -> Iterator[Episode]:
        """`generators` holds the state that PyTorch's had at the start of some passes, by their number."""
        empty = False
        while not empty:
            empty = True
            self._passes += 1
            # A DataLoader shuffles each pass by the global generator, which dropout has also been drawing on.
            if saved := generators.get(self._passes):
                torch.set_rng_state(torch.frombuffer(bytearray.fromhex(saved), dtype=torch.uint8))
            if not isinstance(self._tasks, list | tuple | TaskStream):
                self._generator = torch.get_rng_state().numpy().tobytes().hex()
                self._first_generator = self._generator if self._passes == 1 else self._first_generator
            for episode in unstacked(self._tasks):
                empty, self._first = False, episode if self._first is None else self._first
                yield episode
