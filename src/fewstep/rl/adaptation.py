"""Adapting a learner to one task, which gives a policy to deploy."""

import logging
from typing import Any

from torch import nn

from fewstep.deploy.policy import Policy
from fewstep.errors import DivergenceError, check_count
from fewstep.learners.functional import copy_with, tensors_of
from fewstep.learners.maml import MAML
from fewstep.rl.inner import Agent
from fewstep.rl.tasks import Tasks

log = logging.getLogger("fewstep")


def adapt(learner: MAML, tasks: Tasks, task: Any, *, steps: int | None = None, seed: int = 0) -> Policy:
    """Run episodes of `task`, take policy-gradient steps on them, and return a separate policy.

    Args:
        learner: the trained learner. It is not changed.
        tasks: the environment, and how many episodes each step takes.
        task: what the environment's `set_task` takes: navigation's goal, or the cheetah's direction or velocity.
        steps: how many steps, 0 included. By default as many as in training.
        seed: seeds the episodes.
    """
    agent = Agent(learner, tasks, "plain")
    steps = learner.steps if steps is None else steps
    check_count("steps", steps, minimum=0)
    check_count("seed", seed, minimum=0)
    drawn, by_steps = [tasks.as_task(task, seed)], []
    try:
        for stage in agent.walk(drawn, steps):
            by_steps.append(stage.rollouts.returns.item())
        greedy_return = agent.roll_out(drawn, stage.weights, steps, explore=False).returns.item()
    except DivergenceError as error:
        raise DivergenceError(f"Adapting diverged: {error}. Take fewer steps.") from None
    adapted = {name: stage.weights[0][name].detach().clone() for name in tensors_of(agent.path.network)}
    weights = {name: nn.Parameter(adapted[name]) for name, _ in agent.path.network.named_parameters()}
    network = copy_with(agent.path.network, adapted | weights)
    if network.statistics is not None:
        log.info("The policy holds NormalizeObservation's statistics, so give it raw observations.")
    summary = {"metric": "return", "mean": greedy_return, "by_steps": by_steps, "steps": int(steps)}
    return Policy(network.float(), summary | {"rollouts": tasks.rollouts})
