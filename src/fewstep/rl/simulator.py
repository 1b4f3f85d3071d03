"""The interface through which rollouts step a batch of environments."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewstep.errors import FewstepError
from fewstep.models.actions import Spaces

Array = NDArray[Any]
Signature = list[list[float]]  # some of the observations and the rewards of a few fixed episodes


class SimulationError(FewstepError):
    """An environment raised an exception, or returned something invalid."""


class Outcome(NamedTuple):
    """The result of one time step. Each array starts with (tasks, rollouts)."""

    observations: Array
    rewards: Array
    terminated: Array | bool = False  # the episode is over, and nothing more can be earned
    truncated: Array | bool = False  # it was cut short, and would have gone on


class Statistics(NamedTuple):
    """The statistics that an environment's NormalizeObservation starts with."""

    mean: Array
    variance: Array
    epsilon: float
    seen: int  # the number of observations behind them
    updated: bool  # whether they keep being updated


class Simulator(abc.ABC):
    """Runs many episodes of many tasks in lockstep."""

    spaces: Spaces
    horizon: int | None  # the usual number of time steps
    statistics: Statistics | None = None
    signature: Signature | None = None  # tells a user's environment from another, if its episodes repeat

    @property
    def at_once(self) -> int:
        """How many episodes a test should run side by side."""
        return 800

    @abc.abstractmethod
    def sample_task(self, generator: np.random.Generator) -> Any:
        """Draw one task, using no randomness but `generator`."""

    def checked(self, task: Any) -> Any:
        """Check a task that a user gave, and return it in the form that `sample_task` uses."""
        return task

    @abc.abstractmethod
    def reset(self, tasks: Sequence[Any], seeds: Array) -> Array:
        """Start an episode for each of `seeds` (tasks, rollouts), and give the first observations."""

    @abc.abstractmethod
    def step(self, actions: Array, running: Array) -> Outcome:
        """Take one step. Actions are within bounds. For an episode that is not `running`, any finite result will do."""

    def normalize_by(self, mean: Array, deviation: Array) -> None:  # noqa: B027 - only with `statistics`
        """Pass on the policy's statistics, for wrappers that read normalised observations."""

    def close(self) -> None:  # noqa: B027 - most have nothing to release
        pass


def finite_numbers(task: Any, shape: tuple[int, ...], expected: str) -> Array:
    try:
        values = np.asarray(task, dtype=float).reshape(shape)
    except (TypeError, ValueError, OverflowError):
        values = np.array(np.nan)
    if not np.isfinite(values).all():
        raise FewstepError(f"The task must be {expected}, not {task!r:.80}.")
    return values
