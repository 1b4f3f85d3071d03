"""The conformance suite: checks that every learner and inner rule, built in or your own, should pass.

    @pytest.mark.parametrize("check", fewstep.testing.CHECKS)
    def test_my_rule(check):
        check(MyRule())

A check takes an `InnerRule`, which it gives to `MAML` with 2 steps of 0.1, or a function from `(model, loss)` to any
learner. It builds small float64 classifiers of its own, and raises AssertionError if the learner fails.
"""

import copy
import functools
import tempfile
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

from fewstep.data.episode import Episode
from fewstep.learners.base import Learner, Loss
from fewstep.learners.functional import batch_norms, evaluating
from fewstep.learners.maml import MAML
from fewstep.rules.base import InnerRule
from fewstep.training.evaluation import evaluate
from fewstep.training.trainer import Trainer

__all__ = [
    "CHECKS",
    "check_adapting_is_pure",
    "check_compiled_path",
    "check_degenerate_gradients",
    "check_meta_gradient",
    "check_predictor_matches_evaluation",
    "check_predictor_matches_training",
    "check_queries_are_independent",
    "check_resuming",
    "check_training_helps",
]

Build = Callable[[nn.Module, Loss], Learner]
Check = Callable[[Build | InnerRule], None]

_WAYS = 3
_DIRECTIONS = 16  # along which a meta-gradient is compared with finite differences


def _check(function: Callable[[Build], None]) -> Check:
    """Make a check seeded, and let it take a rule as well as a function that builds a learner."""

    @functools.wraps(function)
    def run(build: Build | InnerRule) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            if isinstance(build, InnerRule):
                function(lambda model, loss: MAML(model, loss, 2, 0.1, rule=copy.deepcopy(build)))
            else:
                function(build)

    return run


@_check
def check_adapting_is_pure(build: Build) -> None:
    """Adapting and evaluating change nothing, work under no_grad, and give a predictor with no tie to the learner."""
    learner, episode = _learner(build, _conv_net()), _episode()
    before = copy.deepcopy(learner.state_dict())
    with torch.no_grad():
        predictor = learner.adapt(episode.support_x, episode.support_y)
    predictions = predictor(episode.query_x)
    learner.adapt(*_episode()[:2])
    evaluate(learner, [episode])
    assert_close(learner.state_dict(), before, rtol=0, atol=0)
    assert_close(learner.adapt(episode.support_x, episode.support_y)(episode.query_x), predictions)
    _require(all(module.training for module in learner.modules()), "adapting left training mode off")
    _require(not predictions.requires_grad, "the predictor keeps a graph")
    with torch.no_grad():
        for tensor in learner.state_dict().values():
            tensor.zero_()
    assert_close(predictor(episode.query_x), predictions, rtol=0, atol=0)


@_check
def check_predictor_matches_evaluation(build: Build) -> None:
    """The predictor gives the predictions that evaluation scores. A transductive rule fails by design."""
    learner, episode = _learner(build, _conv_net()), _episode()
    predictions = learner.adapt(episode.support_x, episode.support_y)(episode.query_x)
    assert_close(predictions, learner.predict_queries(episode, [None])[0])


@_check
def check_predictor_matches_training(build: Build) -> None:
    """The predictor's query loss equals the meta-loss.

    `Classical`, MT-Net's random masks, MAML++ before it is annealed and transductive rules fail by design.
    """
    learner, episode = _learner(build, _conv_net()), _episode()
    predictions = learner.adapt(episode.support_x, episode.support_y)(episode.query_x)
    with evaluating(batch_norms(learner)):  # "running" may use the batch's statistics in training
        assert_close(F.cross_entropy(predictions, episode.query_y), learner.meta_loss(episode).detach())


@_check
def check_queries_are_independent(build: Build) -> None:
    """A query gets the same prediction alone as in a batch. Transductive BatchNorm fails by design."""
    learner, episode = _learner(build, _conv_net()), _episode()
    predictor = learner.adapt(episode.support_x, episode.support_y)
    assert_close(torch.cat([predictor(query[None]) for query in episode.query_x]), predictor(episode.query_x))


@_check
def check_meta_gradient(build: Build) -> None:
    """The meta-gradient is within 1% of finite differences, along random directions.

    First-order learners, Reptile, detached GAP and straight-through masks (MT-Net, Sparse-MAML) fail by design.
    """
    learner, episode = _learner(build, _dense_net()), _episode()
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(learner.meta_loss(episode), weights, materialize_grads=True)
    of_model = {id(weight) for weight in learner.model.parameters()}
    # The model's and the rule's are checked apart, so that neither hides an error in the other.
    for group in (True, False):
        pairs = [pair for pair in zip(weights, gradients, strict=True) if (id(pair[0]) in of_model) == group]
        if pairs:
            gradient = _flat(gradient for _, gradient in pairs)
            directions = torch.linalg.qr(torch.randn(len(gradient), _DIRECTIONS, dtype=torch.float64)).Q.T
            computed, members = directions @ gradient, [weight for weight, _ in pairs]
            measured = computed.new_tensor([_slope(learner, episode, members, each) for each in directions])
            distance, size = (computed - measured).norm().item(), measured.norm().item()
            _require(distance <= 0.01 * size + 1e-8, f"a meta-gradient of norm {size:.3g} is off by {distance:.3g}")


@_check
def check_degenerate_gradients(build: Build) -> None:
    """Zero and rank-one inner gradients give a finite loss and a finite meta-gradient."""
    full = _episode()
    rank_one = Episode(full.support_x[:1], full.support_y[:1], full.query_x[::_WAYS], full.query_y[::_WAYS])
    for episode, silence_head in ((rank_one, False), (full, True)):
        model = _dense_net()
        if silence_head:  # no gradient then reaches the layers before it
            nn.init.zeros_(model.get_parameter("5.weight"))
        learner = _learner(build, model)
        loss = learner.meta_loss(episode)
        loss.backward()
        gradients = _flat(weight.grad for weight in learner.parameters() if weight.grad is not None)
        _require(bool(loss.isfinite() and gradients.isfinite().all()), "the loss or its gradient is not finite")


@_check
def check_training_helps(build: Build) -> None:
    """Outer updates on a few tasks lower the loss on those tasks, and move every parameter."""
    learner, episodes = _learner(build, _dense_net()), [_episode(), _episode()]
    before = [weight.clone() for weight in learner.parameters()]
    trainer = Trainer(learner, episodes, batch_size=2, lr=0.01, engine="plain")
    losses = [trainer.step() for _ in range(20)]
    _require(losses[-1] < losses[0], f"the loss went from {losses[0]:.3g} to {losses[-1]:.3g}")
    for (name, weight), start in zip(learner.named_parameters(), before, strict=True):
        _require(not weight.requires_grad or not weight.equal(start), f"{name} was never updated")


@_check
def check_resuming(build: Build) -> None:
    """A run that is stopped and resumed from its checkpoint ends with the weights of one that is not."""
    whole, episodes = _learner(build, _conv_net()), [_episode() for _ in range(3)]
    first, second = copy.deepcopy(whole), _learner(build, _conv_net())
    with torch.random.fork_rng(devices=[]):
        Trainer(whole, episodes, batch_size=2, engine="plain").fit(4)
    with tempfile.TemporaryDirectory() as folder:
        Trainer(first, episodes, batch_size=2, engine="plain").fit(2, out=folder)
        Trainer(second, episodes, batch_size=2, engine="plain").fit(4, out=folder)
    assert_close(second.state_dict(), whole.state_dict(), rtol=0, atol=0)


@_check
def check_compiled_path(build: Build) -> None:
    """The learner compiles, and then trains as on the plain path. Needs a C++ compiler, and up to a minute."""
    plain, episodes = _learner(build, _dense_net()), [_episode() for _ in range(6)]
    compiled = copy.deepcopy(plain)
    with torch.random.fork_rng(devices=[]):
        Trainer(plain, episodes, batch_size=2, engine="plain").fit(3)
    Trainer(compiled, episodes, batch_size=2, engine="compiled").fit(3)
    assert_close(compiled.state_dict(), plain.state_dict(), rtol=1e-7, atol=1e-8)


CHECKS: tuple[Check, ...] = (
    check_adapting_is_pure,
    check_predictor_matches_evaluation,
    check_predictor_matches_training,
    check_queries_are_independent,
    check_meta_gradient,
    check_degenerate_gradients,
    check_training_helps,
    check_resuming,
    check_compiled_path,
)


def _dense_net() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 4), nn.Tanh(), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, _WAYS))


def _conv_net() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, _WAYS))


def _learner(build: Build, model: nn.Module) -> Learner:
    """Build the learner, and move its rule off its starting point, where it may be plain MAML and hide any fault."""
    learner = build(model.double(), F.cross_entropy)
    of_model = {id(weight) for weight in model.parameters()}
    with torch.no_grad():
        for weight in learner.parameters():
            if id(weight) not in of_model:
                weight.add_(0.3 * torch.randn_like(weight))
    return learner


def _episode() -> Episode:
    centres, labels = torch.randn(_WAYS, 1, 4, 4, dtype=torch.float64), torch.arange(_WAYS).repeat(2)
    support, query = (centres[labels] + 0.5 * torch.randn_like(centres[labels]) for _ in range(2))
    return Episode(support, labels, query, labels)


def _slope(learner: Learner, episode: Episode, weights: list[nn.Parameter], direction: Tensor) -> float:
    """Return the central difference of the meta-loss along a unit vector in the joined weights."""
    start, step, losses = _flat(weights).detach(), 1e-6, []
    for offset in (step, -step, 0):
        for weight, values in zip(
            weights, (start + offset * direction).split([w.numel() for w in weights]), strict=True
        ):
            weight.detach().copy_(values.view_as(weight))
        if offset:
            losses.append(learner.meta_loss(episode).item())
    return (losses[0] - losses[1]) / (2 * step)


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)
