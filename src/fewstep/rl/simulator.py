"""The interface through which rollouts step a batch of environments, and the signature that identifies one."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep import randomness
from fewstep.errors import FewstepError
from fewstep.models.actions import Spaces

Array = NDArray[Any]
Signature = list[list[float]]  # some of the observations and the rewards of a few fixed episodes

_TASKS, _TIME_STEPS = 3, 5  # in a signature
_MAX_OBSERVATIONS = 32  # that a signature keeps per time step
_REPEATS = 16  # two copies of a noisy environment do not agree this often by chance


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


def signature_of(simulator: Simulator) -> Signature | None:
    """Run a new simulator with fixed tasks, seeds and actions. Return None if the results do not repeat.

    Raises:
        FewstepError: episodes depend on earlier ones, as they do under running statistics.
    """
    with randomness.set_apart(torch.device("cpu")):
        tasks = [simulator.sample_task(np.random.default_rng(seed)) for seed in range(_TASKS)]
    rounds = [_episodes(simulator, tasks) for _ in range(2)]
    if alike(*rounds):
        return rounds[0]
    rounds += [_episodes(simulator, tasks) for _ in range(2, _REPEATS)]
    simulator.close()  # so that a new copy is made
    if not all(alike(each, _episodes(simulator, tasks)) for each in rounds):
        return None
    raise FewstepError(
        "The environment's episodes depend on those before them, under the same task, seed and actions. Running "
        "statistics do that, and no checkpoint or policy could keep them. Scale by Gymnasium's NormalizeObservation "
        "or by fixed numbers, and draw noise from self.np_random, which reset(seed=) seeds."
    )


def alike(first: Signature, second: Signature) -> bool:
    return list(map(len, first)) == list(map(len, second)) and all(
        np.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True) for one, other in zip(first, second, strict=True)
    )


def _episodes(simulator: Simulator, tasks: Sequence[Any]) -> Signature:
    with randomness.set_apart(torch.device("cpu")):
        return [_episode(simulator, task, seed) for seed, task in enumerate(tasks)]


def _episode(simulator: Simulator, task: Any, seed: int) -> list[float]:
    kind, stride = simulator.spaces.actions, math.ceil(simulator.spaces.observations / _MAX_OBSERVATIONS)
    noise = torch.from_numpy(kind.noise(np.random.default_rng(seed), _TIME_STEPS, 1, 1))
    numbers = simulator.reset([task], np.array([[seed]]))[0, 0, ::stride].tolist()
    for actions in kind.allowed(kind.chosen(noise.new_zeros(_TIME_STEPS, 1, 1, kind.units), noise)).numpy():
        outcome = simulator.step(actions, np.ones((1, 1), bool))
        numbers += [*outcome.observations[0, 0, ::stride].tolist(), outcome.rewards.item()]
        if np.any(outcome.terminated) or np.any(outcome.truncated):
            break
    return numbers
