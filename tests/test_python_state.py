"""Whatever Python state a step reads, the compiled path computes what the plain path does."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import functools
import itertools
import os
import random
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches_plain, batch_of, classification, meta_gradient, needs_compiler, regression
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.engine import guard
from fewstep.engine import program as compiling
from fewstep.engine.engine import Engine
from fewstep.engine.native import library

SCALE = 1.0
CALLS = 0
settings = types.ModuleType("settings")
settings.scale = 1.0
variable = contextvars.ContextVar("scale", default=1.0)


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


@functools.lru_cache
def cached():
    return {"scale": 1.0}


def helper(x, scale=1.0, *, other=1.0):
    return x * scale * other * SCALE


class Reversal(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return Reversal.strength * upstream


class Busy:
    """A loss that reads a number from every kind of place."""

    shared = 1.0

    def __init__(self):
        self.weight, self.unread = 1.0, 0
        self.nested = {"a": [types.SimpleNamespace(scale=1.0)]}
        self.slotted, self.queue, self.names = Slotted(), collections.deque([1.0]), {"a"}
        self.array, self.tensor = np.ones(1), torch.ones(1)
        self.tensor.scale = 1.0
        self.partial = functools.partial(torch.mul, other=1.0)
        self.target = nn.Dropout(1.0)
        self.weak = weakref.ref(self.target)
        captured = 1.0
        self.closure = lambda: captured

    @property
    def computed(self):
        return self.weight * self.shared

    def __call__(self, guess, y):
        scale = self.computed * self.nested["a"][0].scale * self.slotted.scale * self.queue[-1] * len(self.names)
        scale *= float(self.array[0]) * self.closure() * settings.scale * variable.get() * cached()["scale"]
        scale *= float(os.getenv("FEWSTEP_TEST_SCALE", "1")) * self.weak().p * self.tensor.scale
        return helper(self.partial(F.mse_loss(Reversal.apply(guess), y))) * scale * self.tensor[0]


def setting(owner, name, value):
    return lambda patch: patch.setattr(owner, name, value, raising=False)


@contextlib.contextmanager
def until_undone(do, undo):
    done = do()
    yield
    undo(done)


def changes(learner):
    loss, model = learner.loss, learner.model
    twice = lambda *given: 2 * given[-1]  # noqa: E731
    patches = {
        "an attribute": setting(loss, "weight", 2.0),
        "a class's attribute": setting(Busy, "shared", 2.0),
        "an attribute that hides the class's": setting(loss, "shared", 2.0),
        "a nested setting": setting(loss.nested["a"][0], "scale", 2.0),
        "a tensor's attribute": setting(loss.tensor, "scale", 2.0),
        "a slot": setting(loss.slotted, "scale", 2.0),
        "a closure": setting(loss.closure.__closure__[0], "cell_contents", 2.0),
        "a module's global": setting(settings, "scale", 2.0),
        "a default": setting(helper, "__defaults__", (2.0,)),
        "a weak reference's target": setting(loss.target, "p", 0.5),
        "a backward pass's setting": setting(Reversal, "strength", -1.0),
        "a property": setting(Busy, "computed", property(lambda self: 2.0)),
        "the loss": setting(learner, "loss", F.l1_loss),
        "the inner rate": setting(learner, "lr", 0.2),
        "the steps": setting(learner, "steps", 2),
        "a layer's setting": setting(model[1], "negative_slope", 0.7),
        "a layer": lambda patch: patch.setitem(model._modules, "1", nn.Tanh()),
        "a layer's class": setting(nn.LeakyReLU, "forward", twice),
        "a function of PyTorch's": setting(F, "mse_loss", F.l1_loss),
        "a global": lambda patch: patch.setitem(globals(), "SCALE", 2.0),
        "a global function": lambda patch: patch.setitem(globals(), "helper", twice),
        "a keyword's default": lambda patch: patch.setitem(helper.__kwdefaults__, "other", 2.0),
        "a partial's keyword": lambda patch: patch.setitem(loss.partial.keywords, "other", 2.0),
        "a cached result": lambda patch: patch.setitem(cached(), "scale", 2.0),
        "the environment": lambda patch: patch.setenv("FEWSTEP_TEST_SCALE", "2"),
    }
    for name, change in patches.items():
        with pytest.MonkeyPatch.context() as patch:
            change(patch)
            yield name
    remove = lambda handle: handle.remove()  # noqa: E731
    others = {
        "a deque": (lambda: loss.queue.append(2.0), lambda _: loss.queue.pop()),
        "a set": (lambda: loss.names.add("b"), lambda _: loss.names.remove("b")),
        "an array": (lambda: loss.array.fill(2), lambda _: loss.array.fill(1)),
        "a tensor's data": (lambda: loss.tensor.data.fill_(2), lambda _: loss.tensor.data.fill_(1)),
        "a context variable": (lambda: variable.set(2.0), variable.reset),
        "a forward hook": (lambda: model[0].register_forward_hook(twice), remove),
        "a gradient hook": (lambda: model[0].weight.register_hook(twice), remove),
        "a global hook": (lambda: nn.modules.module.register_module_forward_hook(twice), remove),
    }
    for name, (do, undo) in others.items():
        with until_undone(do, undo):
            yield name


def small(loss=F.mse_loss):
    return fewstep.MAML(nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(), nn.Linear(4, 1)), loss, steps=1, lr=0.1)


def flat(engine, episode):
    return torch.cat([each.flatten() for each in next(engine.results([episode], batch_of(1)))[1:]])


@pytest.fixture
def eager_steps(monkeypatch):
    seen, eager = [], Engine._eager
    monkeypatch.setattr(Engine, "_eager", lambda *given: seen.append(None) or eager(*given))
    return seen


def test_every_kind_of_change_is_seen_at_the_next_step(graphs, eager_steps, float64):
    cached()
    learner, episode = small(Busy()), regression()
    engine = Engine(learner)
    before = flat(engine, episode)
    assert_close(before, meta_gradient(learner, episode))
    for name in changes(learner):
        expected = meta_gradient(learner, episode)
        assert not torch.allclose(expected, before), name
        assert_close(flat(engine, episode), expected, msg=name)
    eager_steps.clear()
    learner.loss.unread += 1
    learner.lr = float("0.1")
    assert_close(flat(engine, episode), before)
    assert (engine.path, len(graphs), eager_steps) == ("compiled", 1, [])


def test_a_value_that_keeps_changing_is_not_compiled_and_one_that_stays_is(graphs, eager_steps, float64):
    learner, episodes = small(), [regression()]
    engine = Engine(learner)
    for step in range(10):
        learner.loss = lambda guess, y, step=step: F.mse_loss(guess, y) / (1 + step)  # each frees the one before
        assert_matches_plain(engine, learner, episodes)
    assert (len(graphs), len(eager_steps)) == (1, 9)
    for _ in range(guard.PATIENCE + 2):
        assert_matches_plain(engine, learner, episodes)
    assert (len(graphs), len(eager_steps)) == (2, 8 + guard.PATIENCE)


def counting_globally(guess, y):
    global CALLS
    CALLS += 1
    return CALLS * F.mse_loss(guess, y)


def scaled_by(value):
    return lambda guess, y: value() * F.mse_loss(guess, y)


def appending():
    seen = []
    return scaled_by(lambda: seen.append(1) or len(seen))


def reseeding(guess, y):
    torch.manual_seed(0)
    return F.mse_loss(guess, y + torch.randn(y.shape))


IMPURE = {
    "a global counter": lambda: globals().update(CALLS=0) or counting_globally,
    "a list that grows": appending,
    "an iterator": lambda: scaled_by(itertools.count(1).__next__),
    "NumPy's generator": lambda: scaled_by(np.random.default_rng(0).random),
    "Python's generator": lambda: scaled_by(random.Random(0).random),
    "a tensor that is written to": lambda: scaled_by(functools.partial(lambda t: t.add_(1).clone(), torch.ones(()))),
    "the clock": lambda: scaled_by(lambda: min(1, time.time())),
    "a seed": lambda: reseeding,
}


def losses(make, engine, steps=2):
    torch.manual_seed(0)
    trainer = fewstep.Trainer(make(), [regression()], 2, optimizer="sgd", lr=1e-3, engine=engine)
    return [trainer.step() for _ in range(steps)], trainer.engine


@pytest.mark.parametrize("name", IMPURE)
def test_a_step_that_a_program_could_not_repeat_takes_the_plain_path(name, graphs):
    assert losses(lambda: small(IMPURE[name]()), "auto") == losses(lambda: small(IMPURE[name]()), "plain")


def test_hooks_that_are_older_than_the_trainer_see_every_pass(graphs):
    def make():
        learner = small()
        learner.model[2].weight.register_hook(torch.zeros_like)
        return learner

    assert losses(make, "auto") == losses(make, "plain")
    learner, passes = small(), []
    learner.model.register_forward_hook(lambda *_: passes.append(1))
    losses(lambda: learner, "auto")
    assert len(passes) == 2 * 2 * 2


@pytest.mark.parametrize(
    "spared",
    [
        lambda bias: setattr(bias, "no_decay", True) or (lambda w: getattr(w, "no_decay", False)),
        lambda bias: functools.partial(lambda spared, w: id(w) == spared, id(bias)),
        lambda bias: {bias}.__contains__,
        lambda bias: lambda w: isinstance(w, nn.Parameter) and w.ndim == 1,
    ],
)
def test_a_penalty_may_recognise_parameters(spared, graphs):
    def make():
        model = nn.Linear(3, 2)
        skip = spared(model.bias)
        penalty = lambda: sum(w.square().sum() for w in model.parameters() if not skip(w))  # noqa: E731
        learner = fewstep.HeadLearner(model, fewstep.heads.Ridge(), lambda p, y: F.mse_loss(p, y) + penalty())
        learner.compiles_by_default = True
        return learner

    assert_close(losses(make, "auto")[0], losses(make, "plain")[0])


@needs_compiler
def test_loading_the_kernels_is_no_part_of_a_step(graphs, monkeypatch):
    folder = library.cache_folder()
    monkeypatch.setattr(library, "cache_folder", lambda: time.time() and folder)  # as platformdirs would
    library.load.cache_clear()
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    )
    trainer = fewstep.Trainer(fewstep.MAML(model, steps=1), [classification((1, 7, 7))], 1)
    trainer.step()
    assert trainer.engine == "compiled"


def test_autocast_is_not_ignored(graphs):
    learner, episode = small(), regression()
    engine = Engine(learner)
    before = flat(engine, episode)
    with torch.autocast("cpu"):
        assert_close(after := flat(engine, episode), meta_gradient(learner, episode))
    assert not after.equal(before)


def test_reptile_does_not_trace_at_every_step(monkeypatch, float64):
    traces, record = [], compiling.trace
    monkeypatch.setattr("fewstep.engine.mapper.trace", lambda *given: traces.append(1) or record(*given))
    found, episodes, loss = [], [regression()], Busy()
    for engine, model in zip(("plain", "compiled"), map(copy.deepcopy, [nn.Linear(3, 1)] * 2), strict=True):
        trainer = fewstep.Trainer(fewstep.Reptile(model, loss, steps=6, lr=0.1), episodes, 2, engine=engine)
        found.append([setattr(loss.slotted, "scale", 1.0 + step) or trainer.step() for step in range(6)])
    assert_close(found[1], found[0])
    assert len(traces) == 2


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = {"gains": [1.0]}

    def forward(self, x):
        return x * self.options["gains"][0] * SCALE


class Smoothed:
    def __init__(self, smoothing):
        self.options = types.SimpleNamespace(smoothing=smoothing)

    def __call__(self, guess, y):
        return F.cross_entropy(guess, y, label_smoothing=self.options.smoothing)


def random_layer(draw):
    return draw.choice(
        [nn.Tanh, nn.ELU, Scaled, lambda: nn.Dropout(0.2), lambda: nn.LayerNorm(4, elementwise_affine=False)]
    )()


def change_at_random(draw, learner):
    model, value = learner.model, draw.uniform(0.1, 0.6)
    layer = draw.choice(list(model))
    draw.choice(
        [
            lambda: setattr(learner, "lr", value),
            lambda: setattr(learner, "first_order", not learner.first_order),
            lambda: setattr(learner, "loss", Smoothed(value)),
            lambda: setattr(learner.loss.options, "smoothing", value),
            lambda: globals().update(SCALE=value + 1),
            lambda: model[1].options["gains"].insert(0, value),
            lambda: model.__setitem__(2, random_layer(draw)),
            lambda: model.__setitem__(-1, nn.Linear(4, 3)),
            lambda: layer.train(not layer.training),
            lambda: layer.register_forward_pre_hook(lambda _, given: given[0] * (1 + value)),
            lambda: model[0].bias.register_hook(lambda gradient: gradient * value),
        ]
    )()


@pytest.mark.parametrize("seed", range(6))
def test_random_models_under_random_changes(seed, graphs, float64, monkeypatch):
    monkeypatch.setattr(guard, "PATIENCE", 1 + seed % 2)

    def run(engine):
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        draw = random.Random(seed)
        torch.manual_seed(seed)
        middle = [random_layer(draw) for _ in range(draw.randint(1, 3))]
        model = nn.Sequential(nn.Linear(3, 4), Scaled(), *middle, nn.Linear(4, 3))
        preconditioner = draw.choice([None, fewstep.ApproximateGAP()])
        learner = fewstep.MAML(model, Smoothed(0.0), steps=1, lr=0.1, preconditioner=preconditioner)
        trainer, found = fewstep.Trainer(learner, [classification((3,))], 1, lr=0.01, engine=engine), []
        for _ in range(6):
            found += [trainer.step() for _ in range(draw.choice([1, 1, 1, 3]))]
            change_at_random(draw, learner)
        return found, learner.state_dict()

    assert_close(run("auto"), run("plain"))
    assert graphs


def test_a_mapping_that_loads_on_demand_is_not_made_to_load(graphs):
    class Registry(collections.OrderedDict):  # as transformers lists its models
        def keys(self):
            raise ImportError

        __iter__ = values = items = keys

    model = nn.Linear(3, 3)
    model.registry = Registry()
    trainer = fewstep.Trainer(fewstep.MAML(model, steps=1), [classification((3,))], 1)
    trainer.step()
    assert (trainer.engine, len(graphs)) == ("compiled", 1)
