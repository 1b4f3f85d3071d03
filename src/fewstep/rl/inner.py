"""MAML's inner loop, with new episodes in the place of a support set at every step."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from fewstep.engine.engine import EngineChoice
from fewstep.errors import FewstepError
from fewstep.learners.base import Tensors
from fewstep.learners.functional import tensors_of
from fewstep.learners.maml import MAML, TaskState
from fewstep.models.actions import Continuous
from fewstep.models.policy_network import PolicyNetwork
from fewstep.rl.advantages import Experience, experiences
from fewstep.rl.paths import has_user_rule, obstacle, path_for
from fewstep.rl.rollouts import Rollouts, roll_out
from fewstep.rl.tasks import Task, Tasks


class Agent:
    """A learner, its tasks, and the path by which its policy is differentiated."""

    def __init__(self, learner: MAML, tasks: Tasks, engine: EngineChoice) -> None:
        self.learner, self.tasks, self._engine = learner, tasks, engine
        self._chosen_for: object = None
        self.refresh()

    def refresh(self) -> None:
        """Check the learner as it is now, and choose the path again if it has changed."""
        network = _network(self.learner, self.tasks)
        self.learner.check_model()
        layout = [(name, weight.shape, weight.dtype) for name, weight in network.named_parameters()]
        if (state := (network, layout, obstacle(self.learner, network))) != self._chosen_for:
            self.path, self._chosen_for = path_for(self.learner, network, self._engine), state
        if not network.is_standard():
            _check_is_a_function(self.learner, network)

    def walk(self, drawn: Sequence[Task], steps: int) -> Iterator["Stage"]:
        """Yield the stages after 0, 1, … `steps` steps, without a graph."""
        self.refresh()
        with torch.no_grad():
            states = [TaskState(self.path.start())] * len(drawn)
        history = []
        for number in itertools.count():
            yield (stage := Stage(self, drawn, [state.tensors for state in states], number))
            if number == steps:
                return
            rows = zip(states, stage.experiences, itertools.repeat(number))
            before = torch.get_rng_state()
            if has_user_rule(self.learner):  # it may keep a task's state on itself, so no other task may come between
                history.append(stage.experiences)
                states = self.path.each(self.path.adapt, zip(*history, strict=True))
            else:
                states = self.path.each(lambda row: self.path.step(*row), rows)
            if not torch.get_rng_state().equal(before):
                raise FewstepError(
                    "The inner step draws random numbers, and TRPO must be able to repeat it. "
                    "Use a rule and a loss that draw none."
                )

    def roll_out(self, drawn: Sequence[Task], weights: Sequence[Tensors], stage: int, explore: bool = True) -> Rollouts:
        network = self.path.network
        if (statistics := network.statistics) is not None:
            self.tasks.simulator.normalize_by(statistics.mean.numpy().copy(), statistics.deviation().numpy())
        return roll_out(self.tasks, drawn, self.path.actors(weights), next(network.parameters()).dtype, stage, explore)


class Stage:
    """The weights of some tasks after the same number of steps, and the episodes that those weights gave."""

    def __init__(self, agent: Agent, drawn: Sequence[Task], weights: Sequence[Tensors], number: int) -> None:
        self._agent, self.weights = agent, weights
        self.rollouts = agent.roll_out(drawn, weights, number)

    @cached_property
    def experiences(self) -> list[Experience]:
        agent = self._agent
        found = experiences(self.rollouts, agent.tasks.discount, agent.tasks.gae_lambda, agent.path.network.statistics)
        return agent.path.each(lambda row: self._prepared(*row), zip(found, self.weights, strict=True))

    def _prepared(self, experience: Experience, weights: Tensors) -> Experience:
        path, network = self._agent.path, self._agent.path.network
        x, taken = path.arranged(experience)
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
    if tasks.simulator.spaces.normalized and not network.spaces.normalized:
        raise FewstepError(
            "The environment has NormalizeObservation, and this policy holds no statistics for it. "
            "Remove the wrapper if the policy was trained without it. Otherwise train again."
        )
    if network.spaces != dataclasses.replace(tasks.simulator.spaces, normalized=network.spaces.normalized):
        raise FewstepError(
            f"The policy is for {network.spaces}, and this environment has {tasks.simulator.spaces}. "
            "Give the environment that it was made for."
        )
    if not (weight := next(network.parameters())).is_cpu or weight.dtype not in (torch.float32, torch.float64):
        raise FewstepError("A policy trains and adapts on the CPU, in float32 or float64. Move the learner there.")
    return network


@torch.no_grad()
def _check_is_a_function(learner: MAML, network: PolicyNetwork) -> None:
    """Refuse a policy whose output for a row can vary. TRPO computes each probability again, in another batch."""
    weight, spaces = next(network.parameters()), network.spaces
    x = torch.randn(8, spaces.observations, generator=torch.Generator().manual_seed(0), dtype=weight.dtype)
    own = tensors_of(network)
    tensors = {name: tensor.clone() for name, tensor in own.items()}
    with torch.random.fork_rng(devices=[]):
        whole, part = learner.run_model(tensors, x)[0], learner.run_model(tensors, x[:4])[0]
    expected = spaces.actions.units * (2 if isinstance(spaces.actions, Continuous) else 1)
    if whole.shape != (len(x), expected):
        raise FewstepError(f"The policy must give {expected} outputs for a row, and gives {tuple(whole.shape[1:])}.")
    kept = all(torch.allclose(tensors[name], own[name], rtol=0, atol=0, equal_nan=True) for name in own)
    if not kept or (whole[:4] - part).norm() > 1e-4 * whole.norm():
        raise FewstepError(
            "A policy's outputs must depend on the observation and the weights alone. This one draws random numbers, "
            "mixes the rows of a batch or writes to a buffer, as dropout, BatchNorm and spectral norm do. Remove those."
        )
