"""A point that must find a goal which it cannot see."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from fewstep.errors import check_choice
from fewstep.models.actions import Continuous, Spaces
from fewstep.rl.simulator import Array, Outcome, Simulator, finite_numbers

Reward = Literal["squared", "distance"]

STRIDE = float(np.float32(0.1))
NEAR = 0.01


class Navigation(Simulator):
    """A point that starts at 0 and observes its position. The reward is minus its (squared) distance to the goal."""

    spaces = Spaces(2, Continuous((2,), (-STRIDE, -STRIDE), (STRIDE, STRIDE)))
    horizon = 100

    def __init__(self, reward: Reward = "squared") -> None:
        check_choice("reward", reward, get_args(Reward))
        self.reward = reward

    def sample_task(self, generator: np.random.Generator) -> Array:
        return generator.uniform(-0.5, 0.5, 2)

    def checked(self, task: Any) -> Array:
        return finite_numbers(task, (2,), "a goal's two coordinates, such as [0.3, -0.2]")

    def reset(self, tasks: Sequence[Any], seeds: Array) -> Array:
        self._goals = np.array(tasks)[:, None].repeat(seeds.shape[1], 1)
        self._positions = np.zeros_like(self._goals)
        return self._positions

    def step(self, actions: Array, running: Array) -> Outcome:
        self._positions += actions
        squares = np.square(self._positions - self._goals)
        squared = squares[..., 0] + squares[..., 1]
        return Outcome(self._positions, -(squared if self.reward == "squared" else np.sqrt(squared)), squared < NEAR**2)
