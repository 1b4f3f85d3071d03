"""Any Gymnasium environment: a copy for each episode, stepped in turn in this thread."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewstep.errors import FewstepError, missing_extra
from fewstep.models.actions import Actions, Continuous, Discrete, Spaces
from fewstep.rl.probing import signature_of
from fewstep.rl.simulator import Array, Outcome, SimulationError, Simulator

with missing_extra("rl", "An environment of your own"):
    import gymnasium
    from gymnasium import spaces, wrappers

    from fewstep.rl.normalizing import Normalizer, take_over

_LARGEST = float(np.finfo(np.float32).max)  # stands for no bound, since JSON has no infinity
MAX_UNITS = 100_000  # of an observation, or of the policy's outputs


class OneByOne(Simulator):
    """`make` gives a new environment with the methods `sample_task(generator)` and `set_task(task)`."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._copies: list[Any] = []
        self._normalizers: list[Normalizer | None] = []  # one for each copy
        self._scaling: tuple[Array | float, Array | float] = (0.0, 1.0)
        first = self._first(1)[0]
        if absent := [name for name in ("sample_task", "set_task") if not first.has_wrapper_attr(name)]:
            raise FewstepError(
                f"{type(first.unwrapped).__name__} has no {' or '.join(absent)}. Give it, or a gymnasium.Wrapper "
                "around it, the methods sample_task(generator), which returns a task, and set_task(task)."
            )
        with _blamed("when asked for its spaces"):
            self._observed, self._acted = first.observation_space, first.action_space
        self.statistics = normalizer.initial if (normalizer := self._normalizers[0]) else None
        self.spaces = Spaces(_observations(self._observed), _actions(self._acted), self.statistics is not None)
        limits = [each._max_episode_steps for each in _wrappers(first) if isinstance(each, wrappers.TimeLimit)]
        self.horizon = min(limits, default=None)
        self.signature = signature_of(self)

    @property
    def at_once(self) -> int:
        """No more than training took, since a copy may hold files or much memory."""
        return len(self._copies)

    def sample_task(self, generator: np.random.Generator) -> Any:
        (first,) = self._first(1)
        first.unwrapped.np_random = generator
        with _blamed("in sample_task"):
            return first.get_wrapper_attr("sample_task")(generator)

    def reset(self, tasks: Sequence[Any], seeds: Array) -> Array:
        self._observations = np.zeros((*seeds.shape, self.spaces.observations))
        copies = self._first(seeds.size)
        for place, (task, rollout) in enumerate(np.ndindex(seeds.shape)):
            copy, seed = copies[place], int(seeds[task, rollout])
            if normalizer := self._normalizers[place]:
                normalizer.mean, normalizer.deviation = self._scaling
            copy.unwrapped.np_random = np.random.default_rng([seed, 1])  # until reset seeds it
            with _blamed("in set_task", tasks[task]):
                copy.get_wrapper_attr("set_task")(tasks[task])
            with _blamed("in reset", tasks[task]):
                observation, _ = _unpacked(copy.reset(seed=seed), "reset", "observation, info")
                self._observations[task, rollout] = self._flat(observation, place)
        self._tasks = tasks
        return self._observations

    def step(self, actions: Array, running: Array) -> Outcome:
        count, place = running.size, 0
        given = actions.astype(self._acted.dtype).reshape(count, *self._acted.shape)
        observations = self._observations.reshape(count, -1)
        rewards, terminated, truncated = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        try:
            for place in np.flatnonzero(running).tolist():
                observation, reward, terminated[place], truncated[place], _ = _unpacked(
                    self._copies[place].step(given[place]), "step", "observation, reward, terminated, truncated, info"
                )
                observations[place], rewards[place] = self._flat(observation, place), _number(reward)
        except Exception:
            with _blamed("in step", self._tasks[place // running.shape[1]]):
                raise
        return Outcome(self._observations, *(each.reshape(running.shape) for each in (rewards, terminated, truncated)))

    def normalize_by(self, mean: Array, deviation: Array) -> None:
        self._scaling = mean, deviation

    def close(self) -> None:
        self._normalizers.clear()
        while self._copies:
            with contextlib.suppress(Exception):  # it must not hide the failure that led here
                self._copies.pop().close()

    def _first(self, count: int) -> list[Any]:
        while len(self._copies) < count:
            with _blamed("when it was made"):
                copy = self._make()
            if not isinstance(copy, gymnasium.Env):
                raise FewstepError(f"The environment must be a gymnasium.Env, and this is a {type(copy).__name__}.")
            if self._copies and copy.unwrapped is self._copies[-1].unwrapped:
                raise FewstepError("Each episode needs an environment of its own. Make a new one at every call.")
            self._normalizers.append(take_over(list(_wrappers(copy))))
            self._copies.append(copy)
        return self._copies[:count]

    def _flat(self, observation: Any, place: int) -> Array:
        """What the policy is given, for an observation of the copy at `place`."""
        boxed = isinstance(self._observed, spaces.Box)
        flat = np.asarray(observation if boxed else spaces.flatten(self._observed, observation)).ravel()
        if len(flat) != self.spaces.observations:
            raise SimulationError(
                f"The environment gave an observation of {len(flat)} number(s), but its observation_space has "
                f"{self.spaces.observations}. Make them agree."
            )
        return normalizer.raw(flat) if (normalizer := self._normalizers[place]) else flat


@contextlib.contextmanager
def _blamed(when: str, task: Any = None) -> Iterator[None]:
    try:
        yield
    except SimulationError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if frame.filename != __file__]
        own = [frame for frame in frames if "site-packages" not in Path(frame.filename).parts] or frames
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        on = "" if task is None else f", on the task {task!s:.80}"
        raise SimulationError(f"The environment failed {when}{on}: {type(error).__name__}: {error}{place}.") from error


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
        actions = Continuous(space.shape, listed(-_at_most(-space.low)), listed(_at_most(space.high)))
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


def _at_most(bound: Array) -> Array:
    """In float32, rounded down, so that a clipped action is inside a float64 space too."""
    rounded = bound.astype(float).clip(-_LARGEST, _LARGEST).astype(np.float32)
    return np.where(rounded > bound, np.nextafter(rounded, np.float32(-_LARGEST)), rounded)


def _wrappers(environment: Any) -> Iterator[Any]:
    while isinstance(environment, gymnasium.Wrapper):
        yield environment
        environment = environment.env
