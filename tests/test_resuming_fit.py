"""`fit(out=)` resumes only the training that made the folder."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fewstep
from fewstep.data import SinusoidTasks


def first(count, split="train"):
    return list(itertools.islice(SinusoidTasks(split), count))


def fit(folder, iterations, loss=F.mse_loss, tasks=None, validation=None, callback=None, **options):
    learner = fewstep.MAML(nn.Linear(1, 1), loss, steps=1)  # unseeded, so each has other weights
    trainer = fewstep.Trainer(learner, SinusoidTasks() if tasks is None else tasks, 2, engine="plain", **options)
    trainer.fit(iterations, out=folder, validation=validation, callback=callback)
    return trainer


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ({}, {"loss": F.l1_loss}, "another loss"),
        ({"loss": nn.HuberLoss(delta=2.0)}, {"loss": nn.HuberLoss(delta=9.0)}, "another loss"),
        ({"loss": lambda p, t: F.mse_loss(p, t)}, {"loss": lambda p, t: 1.01 * F.mse_loss(p, t)}, "another loss"),
        ({}, {"schedule": fewstep.step_decay(0.5, every=1000)}, "another schedule"),
        ({"schedule": fewstep.cosine_decay(2)}, {"schedule": fewstep.cosine_decay(4)}, "another schedule"),
        ({}, {"tasks": SinusoidTasks(seed=1)}, "other tasks"),
        ({}, {"tasks": SinusoidTasks(shots=5)}, "other tasks"),
        ({"tasks": first(30)}, {"tasks": first(29) + first(1)}, "other tasks"),
        ({"tasks": iter(SinusoidTasks())}, {"tasks": iter(SinusoidTasks("val"))}, "other tasks"),
        ({"validation": first(3, "val")}, {"validation": first(3, "test")}, "other validation tasks"),
    ],
)
def test_another_training_is_refused(one, other, message, tmp_path):
    fit(tmp_path, 2, **one)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(fewstep.FewstepError, match=message):
        fit(tmp_path, 4, **other)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_same_training_resumes_however_it_is_written(tmp_path):
    fit(tmp_path, 2, tasks=first(3), schedule=lambda done: 1.0, validation=first(2, "val"))
    resumed = fit(tmp_path, 3, lambda p, t: (p - t).square().mean(), first(3), first(2, "val"))
    assert [row["iteration"] for row in resumed.fit(3)] == [1, 2, 3]


def test_a_loss_that_is_annealed_resumes_where_it_was_or_is_refused(tmp_path):
    def train(folder, iterations, delta):
        torch.manual_seed(0)
        loss = nn.HuberLoss()
        trainer = fit(folder, iterations, loss, callback=lambda done, *_: setattr(loss, "delta", delta(done, loss)))
        return trainer.learner.state_dict()

    for iterations in (2, 4, 4, 6):
        resumed = train(tmp_path, iterations, lambda done, loss: 1 / done)
    assert_close(resumed, train(None, 6, lambda done, loss: 1 / done), rtol=0, atol=0)
    with pytest.raises(fewstep.FewstepError, match="this one differs from it"):
        train(tmp_path, 8, lambda done, loss: 0.9 * loss.delta)


@pytest.mark.parametrize("kind", ["object", "iterator"])
def test_looking_at_a_loss_and_a_schedule_does_not_change_them(kind, tmp_path):
    class Normalised:
        scale = 1.0

        def __call__(self, guess, y):
            self.scale = 0.9 * self.scale + 0.1 * F.mse_loss(guess, y).item()
            return F.mse_loss(guess, y) / self.scale

    def train(folder):
        torch.manual_seed(0)
        optimizer, factors = torch.optim.SGD([torch.zeros(1)], lr=1.0), itertools.count(1)
        optimizer.step()
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        schedules = {
            "object": lambda _: decay.step() or decay.get_last_lr()[0],
            "iterator": lambda _: 1 / next(factors),
        }
        return fit(folder, 3, Normalised(), schedule=schedules[kind]).learner.state_dict()

    assert_close(train(tmp_path), train(None), rtol=0, atol=0)


def test_a_loader_that_shuffles_resumes_exactly_and_knows_its_regularizer(tmp_path):
    data = TensorDataset(torch.randn(16, 3), torch.arange(16) % 2)
    start = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))

    def train(folder, iterations, seed, strength=1):
        torch.manual_seed(seed)
        learner = fewstep.Classical(copy.deepcopy(start), regularizer=lambda x, y: strength * x.square().mean())
        fewstep.Trainer(learner, DataLoader(data, 8, shuffle=True), 1).fit(iterations, out=folder)
        return learner.state_dict()

    train(tmp_path, 3, seed=0)
    assert_close(train(tmp_path, 6, seed=1), train(None, 6, seed=0), rtol=0, atol=0)
    with pytest.raises(fewstep.FewstepError, match="another loss"):
        train(tmp_path, 8, seed=0, strength=2)
    data.tensors[1][-1] ^= 1
    with pytest.raises(fewstep.FewstepError, match="other tasks"):
        train(tmp_path, 8, seed=0)


def test_a_run_keeps_the_clipping_that_it_began_with(tmp_path):
    large = [(x, 100 * y, x, 100 * y) for x, y, *_ in first(2)]
    torch.manual_seed(0)
    whole = fit(None, 2, tasks=large, optimizer="sgd", clip=None)
    torch.manual_seed(0)
    fit(tmp_path, 1, tasks=large, optimizer="sgd", clip=None)
    assert_close(fit(tmp_path, 2, tasks=large, optimizer="sgd").learner.state_dict(), whole.learner.state_dict())


def test_one_changed_example_of_a_data_set_is_noticed(tmp_path):
    x, labels = torch.randn(1500, 1), torch.arange(1500) % 15

    def train(iterations):
        examples = fewstep.data.ExampleSet(x, labels)
        trainer = fewstep.Trainer(
            fewstep.MAML(nn.Linear(1, 5), steps=1), examples.tasks("train", queries=1), engine="plain"
        )
        trainer.fit(iterations, out=tmp_path)
        return examples.split["train"][0]

    x[train(1)] += 5
    with pytest.raises(fewstep.FewstepError, match="other tasks"):
        train(2)
