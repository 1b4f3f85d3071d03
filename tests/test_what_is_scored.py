"""Training and evaluating act on the model, the loss and the tasks as the user built them."""

import copy
import functools
import itertools
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import classification, regression
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset

import fewstep
from fewstep.engine.predictions import CHUNK_TASKS


def small(loss=F.mse_loss, kind=fewstep.MAML, **options):
    return kind(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), loss, **{"steps": 2, "lr": 0.1} | options)


class Given(nn.Module):
    """Its predictions are its inputs."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.weight * x


def score(loss, *tasks):
    found = fewstep.evaluate(fewstep.MAML(Given(), loss, steps=0), [(*task, *task) for task in tasks])
    return found.metric, found.mean


def one_hot(labels, classes=3):
    return F.one_hot(torch.tensor(labels), classes).float()


def last_dimension(guess, y):
    return F.cross_entropy(guess.flatten(0, 1), y.flatten())


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(ignore_index=9),
        nn.NLLLoss(ignore_index=9),
        functools.partial(F.cross_entropy, ignore_index=9, label_smoothing=0.1),
        lambda guess, y: F.cross_entropy(guess[y != 9], y[y != 9]),
        lambda guess, y: F.multi_margin_loss(guess[y != 9], y[y != 9]),
    ],
)
def test_ignored_labels_are_not_mistakes(loss):
    task = one_hot([0, 1, 2, 0, 0, 0]), torch.tensor([0, 1, 2, 1, 9, 9])
    assert score(loss, task, (one_hot([0]), torch.tensor([9]))) == ("accuracy", 0.75)


@pytest.mark.parametrize("kept", [slice(2), slice(-2, None)])
def test_examples_that_a_loss_picks_by_their_scores_all_count(kept):
    def mining(guess, y):
        return F.cross_entropy(guess[y != 9], y[y != 9], reduction="none").sort().values[kept].mean()

    assert score(mining, (one_hot([0, 1, 2, 0, 0]), torch.tensor([0, 1, 2, 1, 9]))) == ("accuracy", 0.75)


def test_evaluating_leaves_the_losss_buffers_and_draws_as_the_plain_path_does():
    class Counting(nn.Module):
        def forward(self, guess, y):
            self.calls += 1
            return F.mse_loss(guess, y)

    loss, tasks = Counting(), [regression()] * CHUNK_TASKS
    loss.register_buffer("calls", torch.zeros(()))
    fewstep.evaluate(small(loss), tasks)
    assert loss.calls == 0
    noisy = small(lambda guess, y: F.mse_loss(guess, y + torch.randn(y.shape)))
    auto, plain = (torch.manual_seed(0) and fewstep.evaluate(noisy, tasks, engine=e).mean for e in ("auto", "plain"))
    assert auto == pytest.approx(plain)


def test_the_loss_decides_which_dimension_holds_the_classes():
    labels = [[0, 0, 1], [2, 1, 1]]
    assert score(last_dimension, (one_hot(labels), torch.tensor(labels))) == ("accuracy", 1.0)
    assert score(F.cross_entropy, (one_hot(labels).transpose(1, 2), torch.tensor(labels))) == ("accuracy", 1.0)


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (lambda guess, y: F.binary_cross_entropy_with_logits(guess[:, 0], y.float()), 1),
        (lambda guess, y: F.gaussian_nll_loss(guess[:, 0], y.float(), guess[:, 1].exp()), 2),
        (lambda distances, y: F.cross_entropy(-distances, y), 2),
        (lambda guess, y: F.cross_entropy(guess[:, :2], y), 5),
    ],
)
def test_outputs_that_are_not_scores_of_classes_get_their_loss(loss, outputs):
    task = torch.randn(6, outputs), torch.arange(6) % 2
    assert score(loss, task) == ("loss", pytest.approx(loss(*task).item()))


def test_a_sequence_model_with_its_own_alignment_is_evaluated():
    def loss(guess, y):
        return F.ctc_loss(guess.log_softmax(2).transpose(0, 1), y, [6] * len(y), [2] * len(y))

    task = torch.randn(3, 6, 4), torch.randint(1, 4, (3, 2))
    assert score(loss, task) == ("loss", pytest.approx(loss(*task).item()))


def test_a_model_that_takes_derivatives_is_evaluated():
    class Forces(nn.Linear):
        def forward(self, x):
            energy = super().forward(x.requires_grad_()).tanh().sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0][:, :1]

    learner, task = fewstep.MAML(Forces(3, 2), F.mse_loss, steps=1), regression()
    assert fewstep.evaluate(learner, [task]).mean == pytest.approx(learner.meta_loss(task).item())


def test_classical_training_is_scored_whatever_its_loss_and_regresses_by_default():
    learner = fewstep.Classical(nn.Sequential(nn.Flatten(), nn.Linear(3, 8)), nn.CrossEntropyLoss(torch.ones(8)))
    x, y = torch.eye(3), torch.arange(3)
    assert fewstep.evaluate(learner, [(x, y, x, y)]).mean == 1
    task = regression()
    expected = F.mse_loss(learner.adapt(*task[:2])(task.query_x), task.query_y).item()
    found = fewstep.evaluate(learner, [task])
    assert (found.metric, found.mean) == ("mse", pytest.approx(expected))


@pytest.mark.parametrize(
    ("loss", "change", "message"),
    [
        (F.mse_loss, lambda x, y: (x, y[:, 0]), r"predictions of shape \(\d+, 1\) with targets of shape \(\d+,\)"),
        (lambda guess, y: (guess - y).abs().mean(), lambda x, y: (x, y[:, 0]), "repeat one to fit the other"),
        (lambda guess, y: (guess.exp() - y.float()).mean(), lambda x, y: (x, y[:, 0].long()), "repeat one"),
        (lambda guess, y: F.mse_loss(guess.squeeze(1), y), lambda x, y: (x, y), "repeat one to fit the other"),
        (nn.L1Loss(), lambda x, y: (x, y.repeat(1, 2)), "repeat one to fit the other"),
        (F.cross_entropy, lambda x, y: (x, torch.full((len(y),), 4)), "Target 4 is out of bounds"),
        (F.mse_loss, lambda x, y: (x[:, :2], y), r"examples of shape \(\d+, 2\)"),
    ],
)
def test_shapes_that_do_not_match_are_refused(loss, change, message):
    task = 2 * change(*regression()[:2])
    with pytest.raises(fewstep.FewstepError, match=message):
        fewstep.Trainer(small(loss), [task], engine="plain").step()
    with pytest.raises(fewstep.FewstepError, match=message):
        fewstep.evaluate(small(loss), [task], steps=0)


def test_a_subclass_is_scored_by_its_own_adapt():
    class Patient(fewstep.MAML):
        def adapt(self, support_x, support_y):
            return super().adapt(support_x, support_y, steps=7)

    learner, tasks = small(kind=Patient), [regression()] * CHUNK_TASKS
    expected = fewstep.evaluate(fewstep.MAML(learner.model, F.mse_loss, steps=7, lr=0.1), tasks[:1]).mean
    assert fewstep.evaluate(learner, tasks).mean == pytest.approx(expected)


def test_a_subclass_of_reptile_is_trained_by_its_own_meta_loss():
    class Still(fewstep.Reptile):
        def meta_loss(self, *episodes):
            return 0 * super().meta_loss(*episodes)

    learner = small(kind=Still)
    before = copy.deepcopy(learner.model.state_dict())
    assert fewstep.Trainer(learner, [regression()]).step() == 0
    assert_close(learner.model.state_dict(), before)


def test_a_weight_penalty_acts_on_the_adapted_weights(float64):
    def penalised(model, guess, y):
        return F.mse_loss(guess, y) + sum(weight.decay * weight.square().sum() for weight in model.parameters())

    model, task = nn.Linear(3, 1, bias=False), regression()
    model.weight.decay = 0.3
    learner = fewstep.MAML(model, functools.partial(penalised, model), steps=3, lr=0.1)
    weight, (x, y, query_x, query_y) = model.weight, task
    for _ in range(3):
        weight = weight - 0.1 * (2 * (x @ weight.T - y).T @ x / len(x) + 0.6 * weight)
    expected = F.mse_loss(query_x @ weight.T, query_y) + 0.3 * weight.square().sum()
    assert_close(learner.adapt(x, y).model.weight, weight)
    assert_close(*(torch.autograd.grad(loss, model.weight) for loss in (learner.meta_loss(task), expected)))
    assert fewstep.evaluate(learner, [task]).mean == pytest.approx(expected.item())


@pytest.mark.parametrize("kind", [fewstep.MAML, fewstep.Reptile])
def test_a_loss_that_keeps_its_own_reference_to_a_weight_is_refused(kind, graphs):
    learner = small(kind=kind)
    kept = learner.model[0].weight
    learner.loss = lambda guess, y: F.mse_loss(guess, y) + kept.square().sum()
    with pytest.raises(fewstep.FewstepError, match=r"'0\.weight' through a reference of its own"):
        learner.adapt(*regression()[:2])
    with pytest.raises(fewstep.FewstepError, match="reference of its own"):
        fewstep.Trainer(learner, [regression()]).step()


class Listed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.layers = layer, [(layer.weight, layer.bias)]

    def forward(self, x):
        return F.linear(x, *self.layers[0])


def test_parameters_that_are_used_from_a_plain_list_adapt(graphs):
    layer, task = nn.Linear(3, 1), regression()
    listed, ordinary = (fewstep.MAML(m, F.mse_loss, steps=1, lr=0.1) for m in (Listed(copy.deepcopy(layer)), layer))
    assert_close(*(learner.adapt(*task[:2])(task.query_x) for learner in (listed, ordinary)))
    trainers = fewstep.Trainer(listed, [task], engine="compiled"), fewstep.Trainer(ordinary, [task], engine="plain")
    assert_close(*([trainer.step() for _ in range(2)] for trainer in trainers), rtol=1e-5, atol=0)


@pytest.mark.parametrize("hidden", [lambda: nn.Parameter(torch.ones(1)), lambda: nn.Linear(1, 1)])
def test_what_only_a_plain_list_holds_is_refused_unless_it_is_frozen(hidden):
    model = nn.Linear(3, 1)
    model.others = [hidden()]
    with pytest.raises(fewstep.FewstepError, match="plain list"):
        fewstep.MAML(model)
    model.others[0].requires_grad_(False)
    assert fewstep.MAML(model).model is model


def test_a_replaced_layer_trains_and_the_others_keep_their_moments():
    learner, task, new = small(), regression(), nn.Linear(4, 1)
    twin = copy.deepcopy(learner)
    trainer, optimizer = (
        fewstep.Trainer(learner, [task], 1, clip=None, engine="plain"),
        torch.optim.Adam(twin.parameters()),
    )
    for step in range(4):
        if step == 2:
            learner.model[2], twin.model[2] = copy.deepcopy(new), copy.deepcopy(new)
            optimizer.add_param_group({"params": list(twin.model[2].parameters())})
        trainer.step()
        optimizer.zero_grad()
        twin.meta_loss(task).backward()
        optimizer.step()
    assert_close(learner.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda learner: learner.model.append(nn.Linear(1, 1)), r"gained the parameter '3\.bias'"),
        (lambda learner: learner.model.__setitem__(0, nn.Linear(3, 5)), r"'0\.weight' had the shape \(4, 3\)"),
        (lambda learner: setattr(learner, "preconditioner", fewstep.GAP()), "cannot be set on a learner afterwards"),
    ],
)
def test_a_change_that_the_learner_cannot_follow_is_refused(change, message):
    learner, task = small(preconditioner=fewstep.GAP()), regression()
    trainer = fewstep.Trainer(learner, [task], engine="plain")
    change(learner)
    for act in (trainer.step, lambda: learner.adapt(*task[:2]), lambda: fewstep.evaluate(learner, [task])):
        with pytest.raises(fewstep.FewstepError, match=message):
            act()


def test_a_buffer_that_is_assigned_to_is_not_lost_silently():
    class Averaging(nn.Linear):
        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean()
            return super().forward(x - self.mean)

    model = Averaging(3, 1)
    model.register_buffer("mean", torch.zeros(()))
    with pytest.raises(fewstep.FewstepError, match="new tensor to its buffer 'mean'"):
        fewstep.MAML(model, F.mse_loss).meta_loss(regression())


class Momentum(fewstep.Preconditioner):
    def __init__(self, in_buffer):
        super().__init__()
        self.in_buffer = in_buffer
        self.register_buffer("velocity", torch.zeros(1, 3))

    def initial(self, weight):
        return {}

    def precondition(self, gradient, learned, step):
        velocity = gradient if step == 0 else 0.9 * self.velocity + gradient
        self.velocity = self.velocity.copy_(velocity) if self.in_buffer else velocity
        return velocity


@pytest.mark.parametrize("in_buffer", [False, True])
@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_tasks_do_not_share_a_preconditioners_state(in_buffer, engine):
    learner = fewstep.MAML(nn.Linear(3, 1, bias=False), F.mse_loss, 2, 0.1, preconditioner=Momentum(in_buffer))
    tasks = [regression() for _ in range(CHUNK_TASKS)]
    expected = np.mean([F.mse_loss(learner.adapt(x, y)(query_x), query_y).item() for x, y, query_x, query_y in tasks])
    assert fewstep.evaluate(learner, tasks, engine=engine).mean == pytest.approx(expected)


@pytest.mark.parametrize(
    "load",
    [
        lambda tasks: DataLoader(tasks, batch_size=3),
        lambda tasks: DataLoader([tuple(task) for task in tasks], batch_size=1),
        lambda tasks: list(DataLoader(tasks, batch_size=2)),
        lambda tasks: DataLoader(tasks, batch_size=1, collate_fn=lambda one: one[0]),
    ],
)
def test_a_dataloaders_stacks_of_tasks_are_taken_apart(load):
    learner, tasks = small(), [regression() for _ in range(4)]
    assert fewstep.evaluate(learner, load(tasks)) == fewstep.evaluate(learner, tasks)
    loaded, listed = (fewstep.Trainer(copy.deepcopy(learner), each, 3, engine="plain") for each in (load(tasks), tasks))
    assert [loaded.step(), loaded.step()] == [listed.step(), listed.step()]
    with pytest.raises(fewstep.FewstepError, match="stack of tasks"):
        learner.meta_loss(next(iter(DataLoader(tasks, batch_size=2))))


class Noisy(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.tensor([index, self.noise()]), index % 15


@pytest.mark.parametrize("noise", [np.random.rand, lambda: torch.rand(()), np.random.default_rng(0).random])
def test_a_random_transform_is_drawn_afresh_for_each_task(noise):
    tasks = list(itertools.islice(fewstep.data.ExampleSet(Noisy(noise)).tasks("train", queries=1), 10))
    assert len(torch.cat([task.query_x for task in tasks]).unique(dim=0)) == 50
    assert all((task.query_x[:, 0] % 15).equal(task.support_x[:, 0] % 15) for task in tasks)


def test_a_random_transform_repeats_with_the_task_or_is_refused():
    stream = fewstep.data.ExampleSet(Noisy(np.random.rand)).tasks("test", queries=1)
    assert_close(next(iter(stream)), next(iter(stream)))

    class Once(IterableDataset):
        def __iter__(self):
            return map(Noisy(np.random.rand).__getitem__, range(30))

    with pytest.raises(fewstep.FewstepError, match="freeze a random transform"):
        fewstep.data.ExampleSet(Once())


def normalised(*norms):
    return nn.Sequential(nn.Linear(3, 4), *itertools.chain(*((norm, nn.Tanh()) for norm in norms)), nn.Linear(4, 3))


def test_the_adapted_models_state_has_the_support_sets_statistics():
    model, (x, y, query, _) = normalised(nn.BatchNorm1d(4)), classification((3,))
    predictor = fewstep.MAML(model, lr=0.1).adapt(3 * x + 1, y)
    model.load_state_dict(predictor.model.state_dict())
    assert_close(model.eval()(query), predictor(query))


@pytest.mark.parametrize(
    "norms",
    [
        lambda: [nn.BatchNorm1d(4, track_running_stats=False)],
        lambda: [nn.BatchNorm1d(4, affine=False, track_running_stats=False) for _ in range(2)],
        lambda: [nn.BatchNorm1d(4)] * 2,
    ],
)
def test_the_adapted_model_predicts_alone_with_any_batch_norm(norms):
    learner, task = fewstep.MAML(normalised(*norms()), lr=0.1), classification((3,))
    predictor = pickle.loads(pickle.dumps(learner.adapt(*task[:2])))
    for module in (predictor, predictor.model):
        assert_close(F.cross_entropy(module(task.query_x), task.query_y), learner.meta_loss(task).detach())


def test_the_meta_gradient_is_clipped_by_default_but_not_reptiles():
    def travel(learner, **options):
        before = nn.utils.parameters_to_vector(learner.parameters()).detach()
        x, y, *_ = regression()
        fewstep.Trainer(learner, [(x, 1e3 * y, x, -1e3 * y)], optimizer="sgd", lr=1, engine="plain", **options).step()
        return (nn.utils.parameters_to_vector(learner.parameters()) - before).norm().item()

    assert travel(small()) == pytest.approx(10)
    assert travel(small(), clip=None) > 100
    assert travel(small(kind=fewstep.Reptile, lr=50.0)) > 100
