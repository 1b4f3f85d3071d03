"""Estimating advantages from episodes, with a linear baseline and generalised advantage estimation (GAE)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewstep.rl.rollouts import Rollouts
from fewstep.rl.simulator import Array

RIDGE = 1e-5
TIME_UNIT = 100
MAX_OBSERVATIONS = 128  # with more than this, the baseline uses only the time


class Experience(NamedTuple):
    """One task's time steps, a row each."""

    observations: Tensor
    taken: Tensor  # the action first, and its advantage last


def experiences(
    rollouts: Rollouts, discount: float, gae_lambda: float, normalize: Callable[[Tensor], Tensor] | None = None
) -> list[Experience]:
    """Compute each task's standardised advantages, under a baseline that is fitted to that task alone."""
    running, rewards = rollouts.running, with_tails(rollouts, discount)
    observations, returns, tasks = rollouts.observations[:-1], discounted(rewards, discount), range(running.shape[1])
    scaled = observations if normalize is None else normalize(torch.from_numpy(observations)).numpy()
    values = np.stack([baseline(scaled[:, i], returns[:, i], running[:, i]) for i in tasks], 1)
    estimates = advantages(rewards, values * running, discount, gae_lambda)
    found = []
    for task in tasks:
        rows = running[:, task]
        own, actions = estimates[:, task][rows], rollouts.actions[:, task][rows]
        taken = np.column_stack([actions, (own - own.mean()) / (own.std() + 1e-8)]).astype(actions.dtype)
        found.append(Experience(torch.from_numpy(observations[:, task][rows]), torch.from_numpy(taken)))
    return found


def with_tails(rollouts: Rollouts, discount: float) -> Array:
    """Return the rewards, with the value of continuing added to the last reward of each truncated episode.

    That value is one number c for a task: the solution of c = mean(r + γ·c·[not terminated]) over its time steps. The
    baseline's value of the last observation would be near 0 at a time limit, apart from its noise. Where a task has
    truncated episodes, those that the horizon stopped are treated alike. Otherwise nothing follows the horizon.
    """
    rewards, lengths, terminated = rollouts.rewards.copy(), rollouts.lengths, rollouts.terminated
    denominator = (1 - discount) * lengths.sum(1) + discount * terminated.sum(1)
    tails = np.divide(rewards.sum((0, 2)), denominator, out=np.zeros(len(denominator)), where=denominator > 0)
    tasks, episodes = np.nonzero(~terminated & rollouts.truncated.any(1, keepdims=True))
    rewards[lengths[tasks, episodes] - 1, tasks, episodes] += discount * tails[tasks]
    return rewards


def discounted(terms: Array, factor: float) -> Array:
    """Return yₜ = Σₖ factorᵏ·xₜ₊ₖ, along the first dimension."""
    sums = terms.astype(float)
    for time in reversed(range(len(sums) - 1)):
        sums[time] += factor * sums[time + 1]
    return sums


def baseline(observations: Array, returns: Array, running: Array) -> Array:
    """Predict one task's returns by ridge regression on (o, o², t, t², t³, 1), with t = step/100.

    The arrays start with (time, rollouts). Only the time is used if there are too many observations, or so few rows
    that the fit would explain away the actions' effects.
    """
    size = observations.shape[-1]
    used = size if size <= MAX_OBSERVATIONS and 2 * (2 * size + 4) <= running.sum() else 0
    o = torch.from_numpy(observations[..., :used]).double()
    t = (torch.arange(len(o), dtype=o.dtype) / TIME_UNIT)[:, None, None] ** torch.arange(4)
    features = torch.cat([o, o.square(), t.expand(-1, o.shape[1], -1)], -1)
    fitted = (features * torch.from_numpy(running)[..., None]).flatten(0, 1)
    gram = fitted.T @ fitted + RIDGE * torch.eye(fitted.shape[1], dtype=o.dtype)
    # With a unit diagonal, large observations neither swamp the others nor make the system singular.
    unit = gram.diagonal().rsqrt()
    inverse = torch.linalg.pinv(unit[:, None] * gram * unit, hermitian=True)
    return (features @ (unit * (inverse @ (unit * (fitted.T @ torch.from_numpy(returns).flatten()))))).numpy()


def advantages(rewards: Array, values: Array, discount: float, gae_lambda: float) -> Array:
    """Aₜ = Σₖ (γλ)ᵏ·δₜ₊ₖ, with δₜ = rₜ + γ·Vₜ₊₁ − Vₜ. Rewards and values are 0 once an episode has ended."""
    td_errors = rewards - values
    td_errors[:-1] += discount * values[1:]
    return discounted(td_errors, discount * gae_lambda)
