"""MAML's inner loop, with new episodes in the place of a support set at every step."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from fewstep.engine.engine import EngineChoice
from fewstep.errors import FewstepError
from fewstep.learners.base import Tensors
from fewstep.learners.maml import MAML
from fewstep.models.policy_network import PolicyNetwork
from fewstep.rl.advantages import Experience, experiences
from fewstep.rl.paths import path_for
from fewstep.rl.rollouts import Rollouts, roll_out
from fewstep.rl.tasks import Task, Tasks


class Agent:
    """A learner among its tasks."""

    def __init__(self, learner: MAML, tasks: Tasks, engine: EngineChoice) -> None:
        self.learner, self.tasks = learner, tasks
        self.path = path_for(learner, _network(learner, tasks), engine)

    def walk(self, drawn: Sequence[Task], steps: int) -> Iterator["Stage"]:
        """The stages after 0, 1, … `steps` steps, without a graph."""
        with torch.no_grad():
            weights = [self.path.start()] * len(drawn)
        for number in itertools.count():
            yield (stage := Stage(self, drawn, weights, number))
            if number == steps:
                return
            rows = zip(weights, stage.experiences, itertools.repeat(number))
            weights = self.path.each(lambda row: self.path.step(*row), rows)

    def roll_out(self, drawn: Sequence[Task], weights: Sequence[Tensors], stage: int, explore: bool = True) -> Rollouts:
        network = self.path.network
        return roll_out(self.tasks, drawn, network.for_each(weights), next(network.parameters()).dtype, stage, explore)


class Stage:
    """Some tasks after the same number of adaptation steps: the weights of each, and its episodes under them."""

    def __init__(self, agent: Agent, drawn: Sequence[Task], weights: Sequence[Tensors], number: int) -> None:
        self._agent, self.weights = agent, weights
        self.rollouts = agent.roll_out(drawn, weights, number)

    @cached_property
    def experiences(self) -> list[Experience]:
        agent = self._agent
        found = experiences(self.rollouts, agent.tasks._discount, agent.tasks._gae_lambda)
        return agent.path.each(lambda row: self._prepared(*row), zip(found, self.weights, strict=True))

    def _prepared(self, experience: Experience, weights: Tensors) -> Experience:
        path, network = self._agent.path, self._agent.path.network
        x, taken = experience = path.arranged(experience)
        old = network.spaces.actions.log_probability(path.at(path.flat(weights), x).outputs, taken[:, :-1])
        return Experience(x, torch.stack([*taken.T[:-1], old, taken[:, -1]]).T)


def _network(learner: MAML, tasks: Tasks) -> PolicyNetwork:
    if not isinstance(tasks, Tasks):
        raise FewstepError(f"Give the environment as fewstep.rl.Tasks(...), not as {tasks!r:.80}.")
    network = learner.model if type(learner) is MAML and learner.head is None else None
    if not isinstance(network, PolicyNetwork) or learner.loss not in (
        network.loss,
        network.ratio_loss,
        network.log_loss,
    ):
        raise FewstepError("Build the learner as fewstep.MAML(network, network.loss), with network = tasks.network().")
    if network.spaces != tasks._simulator.spaces:
        raise FewstepError(
            f"The policy is for {network.spaces}, and this environment has {tasks._simulator.spaces}. "
            "Give the environment that it was made for."
        )
    if not (weight := next(network.parameters())).is_cpu or weight.dtype not in (torch.float32, torch.float64):
        raise FewstepError("A policy trains and adapts on the CPU, in float32 or float64. Move the learner there.")
    return network
