"""Drawing batches from any iterable of episodes, and finding the same place again after a restart."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fewstep.data.episode import Episode, checked
from fewstep.data.stream import TaskStream
from fewstep.errors import FewstepError


class Feed:
    """Goes through the tasks, and through them again whenever they end. `position` counts those drawn."""

    def __init__(self, tasks: Iterable[Any], as_episode: Callable[[object], Episode] = checked) -> None:
        if isinstance(tasks, Episode) or not (isinstance(tasks, Iterable) or hasattr(tasks, "__getitem__")):
            raise FewstepError(
                f"tasks must be an iterable of episodes, such as a list, not one {type(tasks).__name__}."
            )
        self._tasks = tasks
        self._as_episode = as_episode
        self._episodes = self._endless()
        self.position = 0
        self._passes = 0
        self._generator = ""  # the state of PyTorch's at the start of this pass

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
        return [self._as_episode(self._tasks._task(start + place)) for place in share]

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "passes": self._passes, "generator": self._generator}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Our own streams jump to the place. Any other iterable is replayed, which finds it if it is seeded."""
        position = state["position"]
        if isinstance(self._tasks, TaskStream):
            self._episodes, self.position = self._tasks._starting_at(position), position
            self._passes, self._generator = state["passes"], state["generator"]
            return
        self._episodes, self.position, self._passes = self._endless(replaying=state), 0, 0
        while self.position < position:
            self.draw(1)

    def _endless(self, replaying: dict[str, Any] | None = None) -> Iterator[Episode]:
        empty = False
        while not empty:
            empty = True
            self._passes += 1
            # A DataLoader shuffles each pass by the global generator, which dropout has also been drawing on.
            if replaying is not None and replaying["passes"] == self._passes and replaying["generator"]:
                torch.set_rng_state(torch.frombuffer(bytearray.fromhex(replaying["generator"]), dtype=torch.uint8))
            if not isinstance(self._tasks, list | tuple | TaskStream):
                self._generator = torch.get_rng_state().numpy().tobytes().hex()
            for episode in self._tasks:
                empty = False
                yield episode
