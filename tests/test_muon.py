"""The outer optimiser Muon, against the singular value decomposition and PyTorch's own optimisers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import regression
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.experiments.resolve import resolve
from fewstep.training.muon import Muon, orthogonalized


def make_learner():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    return fewstep.MAML(model, F.mse_loss, 1, 0.05, preconditioner=fewstep.MetaSGD())


def polynomial_of_singular_values(matrix):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (8, 8)])
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_singular_values_come_near_one_and_keep_their_directions(shape, size, float64):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = orthogonalized(size * left * torch.logspace(0, -2, min(shape)) @ right)
    values = left.T @ result @ right.T
    assert_close(values, values.diagonal().diag())
    assert 0.68 < values.diagonal().min() < values.diagonal().max() < 1.21


def test_no_gradient_gives_no_update():
    assert not orthogonalized(torch.zeros(3, 5)).any()


def test_a_convolution_moves_as_pytorchs_muon_moves_its_matrix():
    torch.manual_seed(0)
    start = torch.randn(6, 4, 3, 3)
    ours, theirs = nn.Parameter(start.clone(memory_format=torch.channels_last)), nn.Parameter(start.flatten(1).clone())
    optimizers = (
        Muon([{"params": [ours], "orthogonal": True, "weight_decay": 0.1}], lr=0.02),
        torch.optim.Muon([theirs], lr=0.02, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(5, *start.shape):
        ours.grad, theirs.grad = gradient, gradient.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * (ours - start).norm()  # theirs rounds to bfloat16


def test_only_the_models_matrices_are_orthogonalised_and_decay(float64):
    learner, tasks = make_learner(), [regression() for _ in range(4)]
    twin = copy.deepcopy(learner)
    rates = {"lr": 0.01, "preconditioner_lr": 0.2, "weight_decay": 0.3}
    fewstep.Trainer(learner, tasks, 1, optimizer="muon", clip=None, engine="plain", **rates).fit(4)

    matrix, *others = twin.model.parameters()  # the output layer has one row, so it counts as a vector
    adam = torch.optim.Adam([{"params": others}, {"params": twin.preconditioner.parameters(), "lr": 0.2}], lr=0.01)
    velocity = 0
    for task in tasks:
        twin.zero_grad()
        twin.meta_loss(task).backward()
        adam.step()
        with torch.no_grad():
            velocity = 0.9 * velocity + matrix.grad
            update = polynomial_of_singular_values(matrix.grad + 0.9 * velocity)
            matrix -= 0.01 * (0.3 * matrix + 0.2 * 4**0.5 * update)
    assert_close(learner.state_dict(), twin.state_dict())


@pytest.mark.parametrize("recipe", ["cifar-fs", "images"])
def test_a_recipes_weight_decay_for_muon_does_not_reach_other_optimisers(recipe):
    def chosen(**flags):
        config = resolve(recipe, {"backbone": "conv4", **flags})
        return config["optimizer"], config["weight_decay"]

    assert chosen() == ("muon", 0.1)
    assert chosen(optimizer="adam") == ("adam", 0)
    assert chosen(method="reptile") == ("sgd", 0)
    assert chosen(optimizer="sgd", weight_decay=5e-4) == ("sgd", 5e-4)
