"""The sinusoid regression benchmark."""

import math

import numpy as np
import torch
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.data.stream import Split, TaskStream

_BLOCK = 256  # tasks drawn at once, so that sampling costs little beside a sub-millisecond step


class SinusoidTasks(TaskStream):
    """An endless stream of regression tasks y = A·sin(ωx + b), with x and y of shape (points, 1).

    A is in [0.1, 5], ω in [0.8, 1.2], b in [0, π] and x in [−5, 5], all uniform.

    Args:
        split: "train", "val" or "test". Each has different tasks, whatever the seed.
        shots: points in each support set.
        queries: points in each query set.
        seed: the same seed gives the same tasks.
    """

    def __init__(self, split: Split = "train", *, shots: int = 10, queries: int = 10, seed: int = 0) -> None:
        super().__init__(split, shots, queries, seed)
        self._block: tuple[int, list[Tensor]] = (-1, [])

    def task_at(self, index: int) -> Episode:
        number, offset = divmod(index, _BLOCK)
        if self._block[0] != number:
            self._block = (number, self._draw(number))
        return Episode(*[part[offset] for part in self._block[1]])

    def _draw(self, number: int) -> list[Tensor]:
        random = self._generator(number)
        amplitude, frequency, phase = (
            random.uniform(low, high, (_BLOCK, 1, 1)) for low, high in ((0.1, 5), (0.8, 1.2), (0, math.pi))
        )
        # The queries are drawn before the support set, so that the number of shots does not affect them.
        query_x, support_x = (random.uniform(-5, 5, (_BLOCK, count, 1)) for count in (self.queries, self.shots))
        parts = [part for x in (support_x, query_x) for part in (x, amplitude * np.sin(frequency * x + phase))]
        return [torch.from_numpy(part).float() for part in parts]
