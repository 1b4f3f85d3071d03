"""Simulating any Gymnasium environment, with one copy per episode, stepped in turn in this thread."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewstep.errors import FewstepError, missing_extra
from fewstep.models.actions import Actions, Continuous, Discrete, Spaces
from fewstep.rl.simulator import Array, Outcome, SimulationError, Simulator, signature_of

with missing_extra("rl", "An environment of your own"):
    import gymnasium
    from gymnasium import spaces, wrappers

    from fewstep.rl.normalizers import Normalizer, take_over

_LARGEST = float(np.finfo(np.float32).max)  # stands for no bound, since JSON has no infinity
MAX_UNITS = 100_000  # of an observation, or of the policy's outputs


class GymnasiumSimulator(Simulator):
    """Runs the environments that `make` creates, which need `sample_task(generator)` and `set_task(task)`."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._copies: list[Any] = []
        self._normalizers: list[Normalizer | None] = []  # one for each copy
        self._scaling: tuple[Array | float, Array | float] = (0.0, 1.0)
        first = self._get_copies(1)[0]
        if absent := [name for name in ("sample_task", "set_task") if not first.has_wrapper_attr(name)]:
            raise FewstepError(
                f"{type(first.unwrapped).__name__} has no {' or '.join(absent)}. Give it, or a gymnasium.Wrapper "
                "around it, the methods sample_task(generator), which returns a task, and set_task(task)."
            )
        with _reporting("when asked for its spaces"):
            self._observation_space, self._action_space = first.observation_space, first.action_space
        self.statistics = normalizer.initial if (normalizer := self._normalizers[0]) else None
        self.spaces = Spaces(
            _observations(self._observation_space), _actions(self._action_space), self.statistics is not None
        )
        timed = [each for each in _wrappers(first) if isinstance(each, wrappers.TimeLimit)]
        limits = [each._max_episode_steps for each in timed]  # noqa: SLF001 - Gymnasium has no public name for it
        self.horizon = min(limits, default=None)
        self.signature = signature_of(self)

    @property
    def at_once(self) -> int:
        """As many as training has used, since each copy may hold files or much memory."""
        return len(self._copies)

    def sample_task(self, generator: np.random.Generator) -> Any:
        (first,) = self._get_copies(1)
        first.unwrapped.np_random = generator
        with _reporting("in sample_task"):
            return first.get_wrapper_attr("sample_task")(generator)

    def reset(self, tasks: Sequence[Any], seeds: Array) -> Array:
        self._observations = np.zeros((*seeds.shape, self.spaces.observations))
        copies = self._get_copies(seeds.size)
        for index, (task, rollout) in enumerate(np.ndindex(seeds.shape)):
            copy, seed = copies[index], int(seeds[task, rollout])
            if normalizer := self._normalizers[index]:
                normalizer.mean, normalizer.deviation = self._scaling
            copy.unwrapped.np_random = np.random.default_rng([seed, 1])  # until reset seeds it
            with _reporting("in set_task", tasks[task]):
                copy.get_wrapper_attr("set_task")(tasks[task])
            with _reporting("in reset", tasks[task]):
                observation, _ = _unpacked(copy.reset(seed=seed), "reset", "observation, info")
                self._observations[task, rollout] = self._flat(observation, index)
        self._tasks = tasks
        return self._observations

    def step(self, actions: Array, running: Array) -> Outcome:
        count, index = running.size, 0
        given = actions.astype(self._action_space.dtype).reshape(count, *self._action_space.shape)
        observations = self._observations.reshape(count, -1)
        rewards, terminated, truncated = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        try:
            for index in np.flatnonzero(running).tolist():
                observation, reward, terminated[index], truncated[index], _ = _unpacked(
                    self._copies[index].step(given[index]), "step", "observation, reward, terminated, truncated, info"
                )
                observations[index], rewards[index] = self._flat(observation, index), _number(reward)
        except Exception:
            with _reporting("in step", self._tasks[index // running.shape[1]]):
                raise
        return Outcome(self._observations, *(each.reshape(running.shape) for each in (rewards, terminated, truncated)))

    def normalize_by(self, mean: Array, deviation: Array) -> None:
        self._scaling = mean, deviation

    def close(self) -> None:
        self._normalizers.clear()
        while self._copies:
            with contextlib.suppress(Exception):  # it must not hide the failure that led here
                self._copies.pop().close()

    def _get_copies(self, count: int) -> list[Any]:
        """Return the first `count` copies of the environment, making any that are missing."""
        while len(self._copies) < count:
            with _reporting("when it was made"):
                copy = self._make()
            if not isinstance(copy, gymnasium.Env):
                raise FewstepError(f"The environment must be a gymnasium.Env, and this is a {type(copy).__name__}.")
            if self._copies and copy.unwrapped is self._copies[-1].unwrapped:
                raise FewstepError("Each episode needs an environment of its own. Make a new one at every call.")
            self._normalizers.append(take_over(list(_wrappers(copy))))
            self._copies.append(copy)
        return self._copies[:count]

    def _flat(self, observation: Any, index: int) -> Array:
        """Flatten an observation from the copy at `index` for the policy, undoing any NormalizeObservation."""
        boxed = isinstance(self._observation_space, spaces.Box)
        flat = np.asarray(observation if boxed else spaces.flatten(self._observation_space, observation)).ravel()
        if len(flat) != self.spaces.observations:
            raise SimulationError(
                f"The environment gave an observation of {len(flat)} number(s), but its observation_space has "
                f"{self.spaces.observations}. Make them agree."
            )
        return normalizer.raw(flat) if (normalizer := self._normalizers[index]) else flat


@contextlib.contextmanager
def _reporting(when: str, task: Any = None) -> Iterator[None]:
    """Turn an exception inside the block into a `SimulationError` that says where the environment failed."""
    try:
        yield
    except SimulationError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if frame.filename != __file__]
        own = [frame for frame in frames if "site-packages" not in Path(frame.filename).parts] or frames
        line = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        on = "" if task is None else f", on the task {task!s:.80}"
        raise SimulationError(f"The environment failed {when}{on}: {type(error).__name__}: {error}{line}.") from error


def _unpacked(result: Any, method: str, parts: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != parts.count(",") + 1:
        raise SimulationError(f"The environment's {method} must return ({parts}), as in Gymnasium.")
    return result


def _number(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise SimulationError(f"The environment's reward must be one number, not {reward!r:.80}.") from None


def _observations(space: Any) -> int:
    if not isinstance(space, spaces.Space) or not space.is_np_flattenable or spaces.flatdim(space) > MAX_UNITS:
        raise FewstepError(
            f"The observation_space must flatten to at most {MAX_UNITS:,} numbers, and {space!s:.80} does not. "
            "Convert it with a gymnasium.ObservationWrapper."
        )
    return int(spaces.flatdim(space))


def _actions(space: Any) -> Actions:
    def listed(values: Any) -> tuple[Any, ...]:
        return tuple(np.broadcast_to(values, space.shape).ravel().tolist())

    actions: Actions
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        actions = Continuous(space.shape, listed(-_round_down(-space.low)), listed(_round_down(space.high)))
    elif isinstance(space, spaces.Discrete):
        actions = Discrete((), listed(space.start), listed(space.n))
    elif isinstance(space, spaces.MultiDiscrete):
        actions = Discrete(space.shape, listed(space.start), listed(space.nvec))
    elif isinstance(space, spaces.MultiBinary):
        actions = Discrete(space.shape, listed(0), listed(2))
    else:
        raise FewstepError(
            f"The action_space must be a Box of floats, Discrete, MultiDiscrete or MultiBinary, not {space!s:.80}. "
            "Convert it with a gymnasium.ActionWrapper."
        )
    if actions.units > MAX_UNITS:
        raise FewstepError(f"These actions take {actions.units:,} outputs, and the limit is {MAX_UNITS:,}.")
    return actions


def _round_down(bound: Array) -> Array:
    """Round down to float32, so that a clipped action is inside a float64 space too."""
    rounded = bound.astype(float).clip(-_LARGEST, _LARGEST).astype(np.float32)
    return np.where(rounded > bound, np.nextafter(rounded, np.float32(-_LARGEST)), rounded)


def _wrappers(environment: Any) -> Iterator[Any]:
    while isinstance(environment, gymnasium.Wrapper):
        yield environment
        environment = environment.env
