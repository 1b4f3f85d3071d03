"""The outer step, against finite differences and a plain loop."""

import copy
import itertools

import pytest
import torch
from helpers import needs_compiler, svd_step
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close
from worlds import PRECONDITIONERS, small_learner, small_tasks

import fewstep
from fewstep import rl
from fewstep.engine.errors import CannotCompileError
from fewstep.engine.native import library, mlp
from fewstep.rl.trpo import conjugate_gradient

ENGINES = ["plain", pytest.param("compiled", marks=needs_compiler)]


def flat(module):
    return parameters_to_vector(module.parameters()).detach()


def adapted_distribution(learner, objective):
    """MAML or GAP on stored episodes, by backward passes, NumPy's SVD and PyTorch's distributions."""
    model = copy.deepcopy(learner.model)
    learned = learner.preconditioner.learned() if learner.preconditioner else {}
    for x, taken in objective._before:
        model.zero_grad()
        log_probability = Normal(model.head(model.body(x)), model.log_std.exp()).log_prob(taken[:, :2]).sum(1)
        (-log_probability * taken[:, -1]).mean().backward()
        for name, weight in model.named_parameters():
            weight.data -= 0.1 * (svd_step(weight.grad, learned[name]["m"]) if name in learned else weight.grad)
    with torch.no_grad():
        return Normal(model.head(model.body(objective._after.observations)), model.log_std.exp())


def measured_by_loop(old, new, objectives):
    pairs = []
    for objective in objectives.values():
        before, after, taken = *(adapted_distribution(each, objective) for each in (old, new)), objective._after.taken
        ratio = (after.log_prob(taken[:, :2]) - before.log_prob(taken[:, :2])).sum(1).exp()
        pairs.append([(ratio * taken[:, -1]).mean(), kl_divergence(before, after).sum(1).mean()])
    return torch.tensor(pairs).mean(0).tolist()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("kind", "method", "steps", "loss"),
    [
        *itertools.product(["navigation"], PRECONDITIONERS, (1, 2, 3), ["log_loss"]),
        *itertools.product(["navigation"], PRECONDITIONERS, [2], ["ratio_loss"]),
        ("doors", "gap", 2, "ratio_loss"),
        ("doors", "modgrad", 1, "log_loss"),
    ],
)
def test_the_gradient_and_the_hessian_agree_with_finite_differences(kind, method, steps, loss, engine):
    tasks = small_tasks(kind)
    learner = small_learner(tasks, method, steps, loss=loss)
    trainer = rl.Trainer(learner, tasks, 2, damping=0, preconditioner_lr=None, engine=engine)
    objectives, start, h = trainer._gather()[0], flat(learner), 1e-6
    _, gradient, curvature = trainer._trpo.linearized(objectives)
    u, v = torch.randn(2, len(start), dtype=torch.float64)
    own = torch.arange(len(start)) >= len(flat(learner.model))  # the preconditioner's part is small, so try it alone
    directions = [v, *([v * own] if own.any() else [])]
    images = [curvature(direction) for direction in directions]

    def at(move):
        vector_to_parameters(start + h * move, learner.parameters())
        return trainer._trpo.measured(objectives.values())

    for v, image in zip(directions, images, strict=True):
        assert (gradient @ v).item() == pytest.approx((at(v)[0] - at(-v)[0]) / (2 * h), rel=1e-4)
        mixed = (at(u + v)[1] + at(-u - v)[1] - at(u - v)[1] - at(v - u)[1]) / (4 * h * h)
        assert (u @ image).item() == pytest.approx(mixed, rel=1e-3, abs=1e-4 * (kind == "doors"))
        assert image.norm() > 1e-4


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("method", "steps", "rate"), [("maml", 1, None), ("gap", 3, None), ("gap", 2, 3.0)])
def test_an_accepted_step_raises_the_surrogate_and_keeps_to_the_limit(method, steps, rate, engine):
    tasks = rl.Tasks("navigation", rollouts=10, horizon=20)
    learner = small_learner(tasks, method, steps)
    trainer = rl.Trainer(
        learner, tasks, 3, max_kl=0.02, damping=1e-3, curvature_tasks=1, preconditioner_lr=rate, engine=engine
    )
    shortened = 0
    for _ in range(3):
        objectives, old = trainer._gather()[0], copy.deepcopy(learner)
        trainer.step()
        surrogate, kl = measured_by_loop(old, learner, objectives)
        assert surrogate > 1e-6 and 0 < kl <= 0.02
        assert trainer._noted["kl"] == pytest.approx(kl, rel=1e-6)
        shortened += trainer._noted["backtracks"]
    assert shortened > 0


@pytest.mark.parametrize("engine", ENGINES)
def test_the_two_inner_losses_adapt_alike_and_differ_in_the_meta_gradient(engine):
    tasks, found = small_tasks(), []
    for loss in ("log_loss", "loss"):
        trainer = rl.Trainer(small_learner(tasks, "gap", 2, loss=loss), tasks, 2, engine=engine)
        objectives = trainer._gather()[0]
        found.append((objectives[1]._adapted(), trainer._trpo.linearized(objectives)[1]))
    (adapted, gradient), (same, other) = found
    assert_close(adapted, same)
    assert (gradient - other).norm() > 0.01 * gradient.norm()


def test_a_step_that_is_not_accepted_changes_nothing():
    tasks = small_tasks()
    learner = small_learner(tasks)
    trainer, before = rl.Trainer(learner, tasks, 3, max_kl=500, backtracks=0, engine="plain"), flat(learner)
    trainer.step()
    assert (trainer._noted["accepted"], flat(learner).equal(before), trainer.iteration) == (0, True, 1)


def test_adam_moves_the_preconditioner_up_the_surrogate_by_its_rate():
    tasks = small_tasks()
    learner = small_learner(tasks, "approx-gap")
    trainer, before = (
        rl.Trainer(learner, tasks, 3, preconditioner_lr=0.01, engine="plain"),
        flat(learner.preconditioner),
    )
    slope = trainer._trpo.linearized(trainer._gather()[0])[1][-len(before) :]
    trainer.step()
    expected = 0.01 * 0.8 ** trainer._noted["backtracks"] * slope / (slope.abs() + 1e-8)
    assert_close(flat(learner.preconditioner) - before, expected)
    assert expected.abs().max() > 1e-3


def test_conjugate_gradient_solves_and_stops():
    root, b = torch.randn(5, 5, dtype=torch.float64), torch.randn(5, dtype=torch.float64)
    matrix = root @ root.T + torch.eye(5)
    assert_close(conjugate_gradient(matrix.mv, b, 50)[0], torch.linalg.solve(matrix, b))
    x, spread = conjugate_gradient(matrix.mv, b, 2)
    assert spread == pytest.approx((x @ matrix @ x).item())
    for product, right in ((matrix.mv, 0 * b), (torch.zeros_like, b)):
        x, spread = conjugate_gradient(product, right, 5)
        assert (x.tolist(), spread) == ([0] * 5, 0)


@needs_compiler
@given(
    st.integers(1, 20), st.integers(1, 40), st.integers(1, 3), st.integers(1, 5), st.integers(0, 3), st.integers(1, 200)
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_kernels_agree_with_autograd(dtype, inputs, width, depth, units, extras, rows):
    torch.manual_seed(rows)
    model = fewstep.models.MLP(inputs, units, hidden=[width] * depth).to(dtype)
    last = torch.randn(extras, dtype=dtype, requires_grad=True)
    x, mixing = torch.randn(rows, inputs, dtype=dtype), torch.randn(rows, units + extras, dtype=dtype)
    weights = [*model.parameters(), last]
    order = mlp.order(x)
    assert sorted(order.tolist()) == list(range(rows))
    x = x[order]

    def loss(y):
        return (y * mixing).sum(1).sin().mean()

    y = torch.cat([model(x), last.expand(rows, -1)], 1)
    gradient = parameters_to_vector(torch.autograd.grad(loss(y), weights, create_graph=True))
    direction = torch.randn_like(gradient)
    product = parameters_to_vector(torch.autograd.grad(gradient @ direction, weights))
    at = mlp.Pass(mlp.Shape(inputs, width, depth, units, extras), parameters_to_vector(weights), x)
    close = {"rtol": 1e-3, "atol": 1e-4} if dtype == torch.float32 else {"rtol": 1e-9, "atol": 1e-11}
    assert_close([at.outputs, at.gradient(loss), at.hessian(loss)(direction)], [y, gradient, product], **close)


@needs_compiler
@pytest.mark.parametrize(
    ("kind", "method", "options"),
    [
        ("navigation", "modgrad", {"first_order": True}),
        ("cheetah-velocity", "gap", {}),
        ("doors", "maml", {"adapted": "!head"}),
    ],
)
def test_the_compiled_path_on_threads_trains_as_the_plain_one(kind, method, options, two_threads):
    tasks, learners = rl.Tasks(kind, rollouts=5, horizon=30) if kind != "doors" else small_tasks(kind), []
    for engine in ("plain", "compiled"):
        learners.append(small_learner(tasks, method, 2, **options))
        learners[-1].model.body[0].weight.requires_grad_(kind != "doors")
        trainer = rl.Trainer(learners[-1], tasks, 3, cg_steps=3, engine=engine)
        trainer.step()
        assert (trainer.engine, trainer._noted["accepted"]) == (engine, 1)
    assert_close(*map(flat, learners), rtol=1e-5, atol=1e-7)


def test_without_a_compiler_it_takes_the_plain_path_and_says_so(monkeypatch, caplog):
    def refuse(*_):
        raise CannotCompileError("there is no compiler")

    monkeypatch.setattr(library, "load", refuse)
    caplog.set_level("INFO", "fewstep")
    tasks = small_tasks()
    assert rl.Trainer(small_learner(tasks), tasks).engine == "plain"
    assert "there is no compiler" in caplog.text
    with pytest.raises(fewstep.FewstepError, match="there is no compiler"):
        rl.Trainer(small_learner(tasks), tasks, engine="compiled")
