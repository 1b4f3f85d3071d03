"""Drawing batches from any iterable of episodes, and finding the same place again after a restart."""

import itertools
from collections.abc import Iterable, Iterator

from fewstep.data.episode import Episode, checked
from fewstep.data.stream import TaskStream
from fewstep.errors import FewstepError


class Feed:
    """Goes through the tasks, and through them again whenever they end. `position` counts those drawn."""

    def __init__(self, tasks: Iterable[Episode]) -> None:
        if isinstance(tasks, Episode) or not (isinstance(tasks, Iterable) or hasattr(tasks, "__getitem__")):
            raise FewstepError(
                f"tasks must be an iterable of episodes, such as a list, not one {type(tasks).__name__}."
            )
        self._tasks = tasks
        self._episodes = self._endless()
        self.position = 0

    def draw(self, count: int) -> list[Episode]:
        batch = [checked(episode) for episode in itertools.islice(self._episodes, count)]
        if len(batch) < count:
            raise FewstepError(
                f"The tasks ran out after {self.position + len(batch)} episodes. "
                "Pass a list, which is gone through repeatedly, or a generator that does not end."
            )
        self.position += count
        return batch

    def seek(self, position: int) -> None:
        """Our own streams jump there. Any other iterable is replayed, which finds the place if it is seeded."""
        if isinstance(self._tasks, TaskStream):
            self._episodes, self.position = self._tasks._starting_at(position), position
        elif position < self.position:
            self._episodes, self.position = self._endless(), 0
        while self.position < position:
            self.draw(1)

    def _endless(self) -> Iterator[Episode]:
        empty = False
        while not empty:
            empty = True
            for episode in self._tasks:
                empty = False
                yield episode
