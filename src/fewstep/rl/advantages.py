"""From episodes to what a gradient step needs: a linear baseline, and generalised advantage estimation."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewstep.rl.rollouts import Rollouts
from fewstep.rl.simulator import Array

RIDGE = 1e-5
TIME_UNIT = 100


class Experience(NamedTuple):
    """One task's time steps, a row each."""

    observations: Tensor
    taken: Tensor  # the action, then its advantage


def experiences(rollouts: Rollouts, discount: float, gae_lambda: float) -> list[Experience]:
    """For each task, with its own baseline and with its advantages standardised."""
    running, returns = rollouts.running, discounted(rollouts.rewards, discount)
    tasks = range(running.shape[1])
    values = np.stack([baseline(rollouts.observations[:, i], returns[:, i], running[:, i]) for i in tasks], 1)
    estimates = advantages(rollouts, values, discount, gae_lambda)
    found = []
    for task in tasks:
        rows = running[:, task]
        own, actions = estimates[:, task][rows], rollouts.actions[:, task][rows]
        taken = np.column_stack([actions, (own - own.mean()) / (own.std() + 1e-8)]).astype(actions.dtype)
        found.append(Experience(torch.from_numpy(rollouts.observations[:-1, task][rows]), torch.from_numpy(taken)))
    return found


def discounted(terms: Array, factor: float) -> Array:
    """yₜ = Σₖ factorᵏ·xₜ₊ₖ, along the first dimension."""
    sums = terms.astype(float)
    for time in reversed(range(len(sums) - 1)):
        sums[time] += factor * sums[time + 1]
    return sums


def baseline(observations: Array, returns: Array, running: Array) -> Array:
    """Ridge regression of one task's returns on (o, o², t, t², t³, 1), with t = step/100.

    (time + 1, rollouts, size), and (time, rollouts) twice → a value for each observation.
    """
    o = torch.from_numpy(observations).double()
    t = (torch.arange(len(o), dtype=o.dtype) / TIME_UNIT)[:, None, None] ** torch.arange(4)
    features = torch.cat([o, o.square(), t.expand(-1, o.shape[1], -1)], -1)
    fitted = (features[:-1] * torch.from_numpy(running)[..., None]).flatten(0, 1)
    gram = fitted.T @ fitted + RIDGE * torch.eye(fitted.shape[1], dtype=o.dtype)
    # With a unit diagonal, large observations neither swamp the others nor make the system singular.
    unit = gram.diagonal().rsqrt()
    inverse = torch.linalg.pinv(unit[:, None] * gram * unit, hermitian=True)
    return (features @ (unit * (inverse @ (unit * (fitted.T @ torch.from_numpy(returns).flatten()))))).numpy()


def advantages(rollouts: Rollouts, values: Array, discount: float, gae_lambda: float) -> Array:
    """Aₜ = Σₖ (γλ)ᵏ·δₜ₊ₖ, with δₜ = rₜ + γ·Vₜ₊₁ − Vₜ.

    Where an episode was truncated, the value of its last observation stands in for the rest. After termination, and
    after the horizon, nothing follows.
    """
    counted = np.arange(len(values))[:, None, None] < rollouts.lengths + rollouts.truncated
    values = np.where(counted, values, 0)
    surprises = rollouts.running * (rollouts.rewards + discount * values[1:] - values[:-1])
    return discounted(surprises, discount * gae_lambda)
