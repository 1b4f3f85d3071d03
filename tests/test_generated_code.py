"""Generated C++ against PyTorch's own operators, and the learners that take it against the plain path."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches_plain, batch_of, classification, needs_compiler, regression, spread_m
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.engine import backends, stepwise
from fewstep.engine.codegen import lowering
from fewstep.engine.engine import Engine
from fewstep.engine.tracing import record

pytestmark = needs_compiler


@pytest.fixture(autouse=True)
def only_generated(monkeypatch):
    for name in ("direct", "inductor"):
        monkeypatch.setattr(backends, name, lambda *_: pytest.fail("no C++ was generated"))


def operators(a, b, cube, labels):
    """Takes (7, 19), (19, 70), (2, 7, 19) and 7 labels."""
    functions = [torch.abs, torch.cos, torch.erf, torch.exp, torch.expm1, torch.log, torch.log1p, torch.sin, torch.sqrt]
    functions += [torch.tanh, torch.neg, torch.reciprocal, torch.rsqrt, torch.sigmoid, torch.sign, torch.relu]
    functions += [
        F.softplus,
        lambda x: F.gelu(x.clamp(-9, 9)),
        F.leaky_relu,
        F.silu,
        torch.square,
        torch.ones_like,
        torch.logical_not,
    ]
    other, written = cube[1], a.clone()
    written.mul_(2).add_(other, alpha=-0.3)
    columns = cube.clone()
    columns[..., 3], columns[1, 1::2, 4:9] = columns[..., 1] * a[:, 2], a[:3, :5]
    columns[0].T[::2].mul_(3)
    return [
        columns,
        a[1:, ::2].slice_scatter(other[1:, :2], 1, 3, 5),
        *(function(a) for function in functions),
        *(function(a, other) for function in (torch.maximum, torch.minimum, torch.div, torch.lt, torch.ge, torch.eq)),
        *(a**3, a.abs() ** 0.3, 1 - a, torch.sub(a, other[0], alpha=2), written, a.T + b[:, :7], a[1:, ::2] * 2),
        *(a.clamp(-0.5, 0.3), a.clamp(min=other), a.clamp(max=0), torch.where((a > 0) & (other < 1), a, -math.inf)),
        *(a @ b, a @ other.T, b.T @ a.T, a[:, :1] @ b[:1], a @ b[:, :1], cube @ cube.mT, torch.addmm(b[0], a, b)),
        *(cube.sum(), cube.sum((0, 2)), cube.mT.sum(1, keepdim=True), (cube * a).mean(-1), cube.amax(1), (a > 0).sum()),
        *(a.softmax(1), a.log_softmax(0), F.cross_entropy(a, labels), F.mse_loss(a, other), a.double() / 3),
        *(torch.cat([a, other[:, :3]], 1), torch.stack([a.T, other.T]), a.expand(2, 7, 19), a, *cube.unbind()),
        *(a.gather(1, labels[:, None]), a.scatter(1, labels[:, None], 2.0), a.scatter(1, labels[:, None], other)),
        *(a.slice_scatter(other[:, :5], 1, 3, 13, 2), cube.select_scatter(other[:2], 1, -2)),
        *(a[:, 2:4].contiguous(), cube.mT.select_scatter(a.T, 0, 1)),
        *(F.layer_norm(a, (19,), other[0], other[1]), F.layer_norm(cube.mT, (19, 7)), torch.eye(3) * 2),
        *(torch.linalg.solve_ex(other[:, :7], b[:7, :3])[0], torch.linalg.solve_ex(cube[..., :7], cube[..., 7:])[0]),
        *((a > 2).any(0), (cube > 2).any(), torch.linalg.vector_norm(a, dim=1), F.one_hot(labels, 19)),
        *(labels / 2, labels == torch.arange(7), labels * -3, a + torch.tensor([1.5] * 19), a.sum() + labels),
    ]


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 1), (torch.float64, 3)])
def test_each_operator(dtype, width, two_threads):
    a, b = torch.randn(7, 19, dtype=dtype), torch.randn(19, 70, dtype=dtype)
    cubes, labels = torch.randn(width, 2, 7, 19, dtype=dtype), torch.randint(19, (width, 7))
    graph = record(operators, [a, b, cubes[0], labels[0]])
    (run,) = backends.generated([graph], shared=2, width=width, summed=False)
    tolerances = {"rtol": 1e-3, "atol": 1e-4} if dtype == torch.float32 else {}
    special = a.clone()
    special[0, :4] = torch.tensor([math.nan, math.inf, -math.inf, 0])
    for first in (a, special, a.T.contiguous().T):
        expected = [
            torch.stack(each)
            for each in zip(*map(operators, *zip(*[(first, b)] * width, strict=True), cubes, labels), strict=True)
        ]
        found = run(None, first, b, cubes.squeeze(0), labels.squeeze(0))
        assert_close(found, [each.squeeze(0) for each in expected], equal_nan=True, **tolerances)


@pytest.mark.parametrize(
    "function",
    [torch.Tensor.sort, lambda x: x.half() + 1, lambda x: x.add_(1), torch.rand_like, lambda x: x.repeat(9000).exp()],
)
def test_other_graphs_are_left_to_inductor(function):
    with pytest.raises(lowering.UnsupportedError):
        lowering.Lowered(record(lambda x: torch.utils._pytree.tree_leaves(function(x)), [torch.ones(8)]))


@pytest.mark.parametrize("rule", [fewstep.GAP, fewstep.MTNet, fewstep.MetaCurvature])
def test_tasks_are_batched_and_draw_from_their_own_streams(rule, float64):
    model = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Dropout(0.3), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 3))
    learner = fewstep.MAML(model, steps=2, lr=0.1, rule=rule())
    engine = Engine(spread_m(learner) if rule is fewstep.GAP else learner, "compiled")
    for _ in range(2):
        assert assert_matches_plain(engine, learner, [classification((6,), support=24) for _ in range(3)], 1e-6) == 1


@pytest.mark.parametrize("head", [fewstep.heads.Ridge(), fewstep.heads.Prototypes(normalize=True)])
def test_heads_on_an_mlp_are_batched_by_default(head, float64):
    learner = fewstep.HeadLearner(fewstep.models.MLP(6, None), head)
    assert assert_matches_plain(Engine(learner), learner, [classification((6,)) for _ in range(3)]) == 1


def test_many_steps_replay_their_draws():
    learner = fewstep.MAML(nn.Sequential(nn.Linear(6, 3), nn.Dropout(0.5)), steps=stepwise.KEPT_STEPS + 2, lr=0.1)
    episodes = [classification((6,)) for _ in range(2)]
    assert assert_matches_plain(Engine(learner, "compiled"), learner, episodes, 1e-5) == 1


@pytest.mark.parametrize("normalization", ["support", "transductive", "running"])
def test_conv4(normalization, two_threads, float64):
    model = fewstep.models.Conv4(3, 3, image_size=21, width=9)
    model.body[1].append(nn.Dropout(0.2))
    learner = spread_m(
        fewstep.MAML(model, steps=stepwise.KEPT_STEPS + 1, rule=fewstep.GAP(), normalization=normalization)
    )
    engine, episodes = Engine(learner, "compiled"), [classification((3, 21, 21)) for _ in range(3)]
    assert_matches_plain(engine, learner, episodes, 1e-6)
    first = list(engine.results(episodes, batch_of(3)))
    for _ in range(30):  # the threads draw in any order
        assert_close(list(engine.results(episodes, batch_of(3))), first, rtol=0, atol=0)


def test_gap_on_gradients_of_low_rank_equals_the_plain_path_on_any_number_of_threads(two_threads):
    learner = spread_m(fewstep.MAML(fewstep.models.MLP(1, 1), F.mse_loss, steps=2, rule=fewstep.GAP()))
    episodes, engine = [fewstep.data.SinusoidTasks()[index] for index in range(8)], Engine(learner, "compiled")
    assert_matches_plain(engine, learner, episodes, 1e-3)
    on_two = list(engine.results(episodes, batch_of(8)))
    torch.set_num_threads(1)
    assert_close(list(engine.results(episodes, batch_of(8))), on_two, rtol=0, atol=0)


def test_a_label_without_an_output_is_an_error():
    episode = classification((6,))
    trainer = fewstep.Trainer(fewstep.MAML(nn.Linear(6, 3), steps=1), [episode], engine="compiled")
    trainer.step()
    episode.query_y[0], before = 3, copy.deepcopy(trainer.learner.state_dict())
    with pytest.raises(IndexError, match="label"):
        trainer.step()
    assert_close(trainer.learner.state_dict(), before, rtol=0, atol=0)


def test_native_adam_equals_pytorchs_and_follows_weights_that_move(float64):
    start = fewstep.MAML(nn.Sequential(nn.Linear(3, 17), nn.Linear(17, 1)), F.mse_loss, 1, rule=fewstep.MetaSGD())
    options = {"lr": 0.01, "preconditioner_lr": 0.03, "weight_decay": 0.1, "clip": 0.5, "schedule": lambda n: 0.9**n}
    episodes = [regression() for _ in range(4)]
    ours, theirs = (fewstep.Trainer(copy.deepcopy(start), episodes, engine=e, **options) for e in ("compiled", "plain"))
    for _ in range(4):
        assert ours.step() == pytest.approx(theirs.step())
        for weight in ours.learner.parameters():
            weight.data = weight.data.clone()
    assert ours._optimizer._native.applies and theirs._optimizer._native is None
    assert ours.gradient_norms == pytest.approx(theirs.gradient_norms)
    assert_close(ours.learner.state_dict(), theirs.learner.state_dict())
    assert_close(ours._optimizer.save()[0], theirs._optimizer.save()[0])
