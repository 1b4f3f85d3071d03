"""A policy that its user has changed is the one that acts, trains and ships."""

import numpy as np
import pytest
import torch
from helpers import needs_compiler
from torch import nn
from torch.testing import assert_close
from worlds import small_tasks

import fewstep
from fewstep import rl
from fewstep.models.policy_network import PolicyNetwork
from fewstep.rl.inner import Agent


class Wider(PolicyNetwork):
    """Its deviation depends on the observation."""

    def forward(self, x):
        return super().forward(x) + torch.cat([0 * x, x - 2], 1)


class Penalised(PolicyNetwork):
    def loss(self, outputs, taken):
        return super().loss(outputs, taken) + outputs.var(0).sum()  # not a sum over rows


def set_class(kind):
    return lambda network: setattr(network, "__class__", kind)


CHANGES = {
    "layer": lambda network: network.body.__setitem__(1, nn.Tanh()),
    "hook": lambda network: network.head.register_forward_hook(lambda _, __, output: output - 1),
    "pre-hook": lambda network: network.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
    "method": lambda network: setattr(network.body[3], "forward", torch.sin),
    "subclass": set_class(Wider),
    "loss": set_class(Penalised),
    "gradient hook": lambda network: network.head.weight.register_hook(torch.zeros_like),
}


def learner_of(tasks, change=lambda _: None, **options):
    torch.manual_seed(0)
    network = tasks.network(width=6).double()
    for weight in network.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    change(network)
    return fewstep.MAML(network, network.loss, 1, 0.1, **options)


@pytest.mark.parametrize("name", CHANGES)
def test_actions_are_drawn_from_the_networks_own_outputs(name):
    tasks = small_tasks()
    learner, task = learner_of(tasks, CHANGES[name]), tasks.sample("train", 0)
    rollouts = next(Agent(learner, tasks, "auto").walk([task], 0)).rollouts
    generator = task.generator(0)
    generator.integers(2**31, size=4)
    noise = torch.from_numpy(generator.standard_normal((6, 4, 2), np.float32)).flatten(0, 1)
    mean, log_std = learner.model(torch.from_numpy(rollouts.observations[:-1]).flatten(0, 2)).detach().chunk(2, 1)
    assert_close(torch.from_numpy(rollouts.actions).flatten(0, 2), mean + noise * log_std.exp())


@needs_compiler
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_makes_the_compiled_path_step_aside(name):
    tasks, found = small_tasks(), []
    for engine in ("plain", "auto"):
        learner = learner_of(tasks)
        trainer = rl.Trainer(learner, tasks, 2, cg_steps=2, engine=engine)
        trainer.step()
        before = trainer.engine
        CHANGES[name](learner.model)
        learner.loss, learner.lr = learner.model.loss, 0.3
        trainer.step()
        found.append(list(learner.parameters()))
    assert (before, trainer.engine, trainer._noted["accepted"]) == ("compiled", "plain", 1)
    assert_close(*found)
    with pytest.raises(fewstep.FewstepError, match="of its own"):
        rl.Trainer(learner, tasks, engine="compiled")


def test_a_changed_network_adapts_and_exports_and_is_not_saved_as_another(tmp_path):
    tasks = small_tasks()
    learner, x = (
        learner_of(tasks, lambda network: network.head.register_forward_hook(lambda *_: _[2] / 50)),
        torch.randn(5, 2),
    )
    policy = rl.adapt(learner, tasks, [0.3, 0.1], steps=0)
    policy.export(tmp_path / "policy.pt2")
    assert_close(
        torch.export.load(tmp_path / "policy.pt2").module()(x), learner.model.float()(x)[:, :2].clamp(-0.1, 0.1)
    )
    with pytest.raises(fewstep.FewstepError, match="Export it"):
        policy.save(tmp_path / "policy")
    assert not (tmp_path / "policy").exists()


@pytest.mark.parametrize(
    "layer", [nn.Dropout(), nn.BatchNorm1d(6), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))], ids=str
)
def test_a_policy_that_is_not_a_function_of_one_observation_is_refused(layer):
    tasks = small_tasks()
    learner = learner_of(tasks, lambda network: network.body.append(layer.double()))
    with pytest.raises(fewstep.FewstepError, match="the observation and the weights alone"):
        rl.Trainer(learner, tasks)


def test_a_checkpoint_does_not_resume_under_a_subclasss_loss(tmp_path):
    tasks = small_tasks()
    rl.Trainer(learner_of(tasks), tasks, 1, engine="plain").fit(1, validation_episodes=1, out=tmp_path)
    with pytest.raises(fewstep.FewstepError, match=r"not 'Penalised\.loss'"):
        rl.Trainer(learner_of(tasks, CHANGES["loss"]), tasks, 1, engine="plain").fit(2, out=tmp_path)


def test_a_random_inner_step_is_refused():
    class Noisy(fewstep.Preconditioner):
        def initial(self, weight):
            return {}

        def precondition(self, gradient, learned, step):
            return gradient * torch.rand_like(gradient)

    tasks = small_tasks()
    with pytest.raises(fewstep.FewstepError, match="draws random numbers"):
        rl.Trainer(learner_of(tasks, preconditioner=Noisy()), tasks, 2).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda learner: learner.model.body.__setitem__(2, nn.Linear(6, 6).double()),
        lambda learner: learner.model.log_std.requires_grad_(False),
        lambda learner: learner.float(),
    ],
)
def test_parameters_that_the_trainer_does_not_hold_are_refused(change):
    tasks = small_tasks()
    trainer = rl.Trainer(learner_of(tasks), tasks, 2, engine="plain")
    change(trainer.learner)
    with pytest.raises(fewstep.FewstepError, match="after the Trainer was made"):
        trainer.step()
