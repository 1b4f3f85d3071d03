"""Running policies: all tasks and episodes side by side, with one pass through the network per time step."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from fewstep.errors import DivergenceError, FewstepError
from fewstep.models.policy_network import Actors
from fewstep.rl.simulator import Array, Outcome, SimulationError
from fewstep.rl.tasks import Task, Tasks

log = logging.getLogger("fewstep")

MAX_NUMBERS = 2**30  # in the episodes of one call


class Rollouts(NamedTuple):
    """A batch of episodes. Arrays start with (time, tasks, rollouts), unless a comment says otherwise."""

    observations: Array  # one step longer, since it includes the final observation
    actions: Array  # as they were drawn, before any clipping
    rewards: Array  # 0 once an episode has ended
    lengths: Array  # (tasks, rollouts)
    terminated: Array  # (tasks, rollouts)
    truncated: Array  # (tasks, rollouts): the environment cut the episode short without terminating it

    @property
    def returns(self) -> Array:
        """Each task's mean return, not discounted."""
        return self.rewards.sum(0).mean(1)

    @property
    def running(self) -> Array:
        return np.arange(len(self.rewards))[:, None, None] < self.lengths


@torch.no_grad()
def roll_out(
    tasks: Tasks,
    drawn: Sequence[Task],
    actors: Actors,
    dtype: torch.dtype,
    stage: int,
    explore: bool = True,
) -> Rollouts:
    """Run each task's episodes under its policy. Without `explore`, the most likely action is always taken."""
    simulator, horizon, shape = tasks.simulator, tasks.horizon, (len(drawn), tasks.rollouts)
    size, kind = simulator.spaces.observations, simulator.spaces.actions
    if (numbers := horizon * shape[0] * shape[1] * (size + kind.units)) > MAX_NUMBERS:
        raise FewstepError(
            f"These episodes would hold {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}. "
            "Lower the horizon, the rollouts or the batch size."
        )
    generators = [task.generator(stage) for task in drawn]
    seeds = np.array([generator.integers(2**31, size=shape[1]) for generator in generators])
    noise = torch.from_numpy(np.stack([kind.noise(each, horizon, shape[1]) for each in generators], 1)).to(dtype)
    noise *= actors.spread
    seen = torch.empty(horizon + 1, *shape, size, dtype=dtype)
    observations, actions, rewards = seen.numpy(), [], np.zeros((horizon, *shape))
    running, (terminated, truncated), lengths = np.ones(shape, bool), np.zeros((2, *shape), bool), np.zeros(shape, int)

    def record(time: int, outcome: Outcome) -> None:
        with np.errstate(over="ignore"):
            observations[time] = outcome.observations
        for what, values in (("an observation", observations[time]), ("a reward", outcome.rewards)):
            if not np.isfinite(values).all():
                _refuse(what, values, drawn, time)

    record(0, Outcome(simulator.reset([task.value for task in drawn], seeds), np.zeros(shape)))
    for time in range(horizon):
        units = actors.units(seen[time])
        if units.shape[-1] > kind.units:
            units, log_std = units.chunk(2, -1)
            noise[time] *= log_std.exp()
        chosen = kind.chosen(units, noise[time] if explore else None)
        if not (np.isfinite(units.numpy()).all() and np.isfinite(chosen.numpy()).all()):
            raise DivergenceError(f"after {stage} adaptation step(s), the policy's actions are not finite")
        outcome = simulator.step(kind.allowed(chosen).numpy(), running)
        record(time + 1, outcome)
        actions.append(chosen.numpy())
        np.multiply(outcome.rewards, running, out=rewards[time])
        lengths += running
        terminated |= running & outcome.terminated
        truncated |= running & outcome.truncated
        running = ~(terminated | truncated)
        if not running.any():
            break
    if running.any() and tasks.expects_an_end:
        log.warning("Episodes have not ended after %d time steps, and are stopped there. Set the horizon.", horizon)
        tasks.expects_an_end = False
    steps, ends = len(actions), (terminated, truncated & ~terminated)
    return Rollouts(observations[: steps + 1], np.stack(actions), rewards[:steps], lengths, *ends)


def _refuse(what: str, values: Array, drawn: Sequence[Task], time: int) -> NoReturn:
    index = tuple(np.argwhere(~np.isfinite(values))[0])
    value = "NaN" if np.isnan(values[index]) else "infinity, or a number too large for the policy"
    when = f"at time step {time}" if time else "from reset"
    raise SimulationError(
        f"The environment returned {what} with {value} {when}, on the task {drawn[index[0]].value!s:.80}."
    )
