import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import classification, regression
from torch import nn
from torch.testing import assert_close

import fewstep

pytestmark = pytest.mark.usefixtures("float64")


def net():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))


def plain_reptile(model, batches, steps, lr, rates, c):
    """Copies of the model with torch's own Adam, and weight clustering as a term of the loss."""
    state = None
    for episodes, rate in zip(batches, rates, strict=True):
        copies = [copy.deepcopy(model) for _ in episodes]
        adams = [torch.optim.Adam(each.parameters(), lr, betas=(0.0, 0.999)) for each in copies]
        for adam in adams if state else ():
            adam.load_state_dict(copy.deepcopy(state))
        for _ in range(steps):
            centres = [
                torch.stack(same).mean(0).detach() for same in zip(*(m.parameters() for m in copies), strict=True)
            ]
            for each, adam, episode in zip(copies, adams, episodes, strict=True):
                loss = F.cross_entropy(each(episode.support_x), episode.support_y)
                for weight, centre in zip(each.parameters(), centres, strict=True):
                    if weight.ndim > 1:
                        loss = loss + c * sum(
                            (w - m).square().sum() / m.square().sum() for w, m in zip(weight, centre, strict=True)
                        )
                adam.zero_grad()
                loss.backward()
                adam.step()
        states = [adam.state_dict() for adam in adams]
        state = copy.deepcopy(states[0])
        for index, kept in state["state"].items():
            kept["exp_avg_sq"] = torch.stack([s["state"][index]["exp_avg_sq"] for s in states]).mean(0)
        for weight, *ends in zip(model.parameters(), *(m.parameters() for m in copies), strict=True):
            weight.data += rate * (torch.stack(ends).mean(0).detach() - weight.data)
    return model


def trained(model, episodes, batch_size=3, **options):
    learner = fewstep.Reptile(copy.deepcopy(model), steps=4, lr=0.05, **options)
    fewstep.Trainer(learner, episodes, batch_size, schedule=fewstep.linear_decay(3)).fit(3)
    return learner


@pytest.mark.parametrize("c", [0.0, 0.5])
def test_training_is_the_plain_loop(c):
    model, episodes = net(), [classification((1, 4, 4)) for _ in range(9)]
    learner = trained(model, episodes, clustering=c)
    expected = plain_reptile(model, [episodes[:3], episodes[3:6], episodes[6:]], 4, 0.05, [1, 2 / 3, 1 / 3], c)
    assert_close(learner.model.state_dict(), expected.state_dict())


def test_a_loop_of_ones_own_is_the_trainers():
    model, episodes = net(), [classification((1, 4, 4)) for _ in range(3)]
    own, other = (fewstep.Reptile(copy.deepcopy(model), clustering=5.0) for _ in range(2))
    loss = own.meta_loss(*episodes)
    loss.backward()
    torch.optim.SGD(own.parameters(), lr=1).step()
    assert fewstep.Trainer(other, episodes, 3).step() == pytest.approx(loss.item())
    assert_close(own.state_dict(), other.state_dict())
    fewstep.Trainer(other, episodes, 3, optimizer="adam").step()
    assert (other.model[0].weight - own.model[0].weight).abs().max() <= 1e-3


def test_weight_clustering_needs_two_tasks_and_not_their_order():
    model, episodes = net(), [classification((1, 4, 4)) for _ in range(3)]

    def weights(episodes, batch_size, c):
        return nn.utils.parameters_to_vector(trained(model, episodes, batch_size, clustering=c).parameters())

    with pytest.warns(UserWarning, match="nothing on one task"):
        assert weights(episodes, 1, 5.0).equal(weights(episodes, 1, 0.0))
    assert (weights(episodes, 3, 5.0) - weights(episodes, 3, 0.0)).norm() > 0.01
    assert_close(weights(episodes, 3, 5.0), weights(episodes[::-1], 3, 5.0))


def test_inner_batches_go_through_the_support_set_with_classes_interleaved():
    seen = []
    learner = fewstep.Reptile(nn.Linear(1, 3), lambda out, y: seen.append(y.tolist()) or out.sum(), 3, inner_batch=4)
    learner.adapt(torch.randn(6, 1), torch.tensor([0, 0, 1, 1, 2, 2]))
    assert seen == [[0, 1, 2, 0], [1, 2, 0, 1], [2, 0, 1, 2]]


def test_adapting_is_adam_from_the_kept_state_and_regresses():
    learner, episode = fewstep.Reptile(nn.Linear(3, 1), F.mse_loss, steps=7, lr=0.1), regression()
    model = copy.deepcopy(learner.model)
    adam = torch.optim.Adam(model.parameters(), 0.1, betas=(0.0, 0.999))
    for _ in range(7):
        adam.zero_grad()
        F.mse_loss(model(episode.support_x), episode.support_y).backward()
        adam.step()
    assert_close(learner.adapt(*episode[:2])(episode.query_x), model(episode.query_x))
