"""An environment's signature: a few fixed episodes, which identify it and show whether it keeps hidden state."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fewstep import randomness
from fewstep.errors import FewstepError
from fewstep.rl.simulator import Signature, Simulator

_TASKS = 3
_TIME_STEPS = 5
_MAX_OBSERVATIONS = 32  # kept per time step
_REPEATS = 16  # two copies of a noisy environment do not agree so often by chance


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
