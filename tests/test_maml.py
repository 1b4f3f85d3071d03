import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import classification, fine_tuned, meta_gradient, regression, spread_m
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.models import MLP, Conv4

pytestmark = pytest.mark.usefixtures("float64")


def mlp_learner(**options):
    return fewstep.MAML(MLP(3, 1, hidden=(5, 5)), F.mse_loss, 3, 0.1, **options)


def test_worked_example():
    # w = 1, L = (2w − 4)², so g = −8 and w′ = 1.8. The query loss is (w′ − 1)² = 0.64, and dw′/dw = 1 − 0.1·8.
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    episode = fewstep.Episode(*(torch.tensor([[value]]) for value in (2.0, 4.0, 1.0, 1.0)))
    assert fewstep.MAML(model, F.mse_loss, 1, 0.1).meta_loss(episode).item() == pytest.approx(0.64)
    assert meta_gradient(fewstep.MAML(model, F.mse_loss, 1, 0.1), episode).item() == pytest.approx(1.6 * 0.2)
    assert meta_gradient(fewstep.MAML(model, F.mse_loss, 1, 0.1, first_order=True), episode).item() == pytest.approx(
        1.6
    )


@pytest.mark.parametrize("steps", [None, 0, 1, 12])
def test_any_number_of_steps(steps):
    learner, episode = spread_m(mlp_learner(preconditioner=fewstep.GAP())), regression()
    expected = fine_tuned(learner, episode, steps)(episode.query_x).detach()
    assert_close(learner.adapt(*episode[:2], steps=steps)(episode.query_x), expected)
    score = fewstep.evaluate(learner, [episode], steps=steps)
    assert (score.metric, score.mean) == ("mse", pytest.approx(F.mse_loss(expected, episode.query_y).item()))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_works_with_gradients_off(context):
    learner, episode = mlp_learner(preconditioner=fewstep.GAP()), regression()
    with context():
        inside = fewstep.Episode(*(tensor.clone() for tensor in episode))
        loss, predictions = learner.meta_loss(inside), learner.adapt(*inside[:2])(inside.query_x)
    assert_close(loss, learner.meta_loss(episode).detach())
    assert_close(predictions, learner.adapt(*episode[:2])(episode.query_x))


def test_predictor_holds_neither_the_support_set_nor_a_graph():
    learner, episode = fewstep.MAML(Conv4(1, 3, image_size=16, width=4)), classification((1, 16, 16))
    support = episode.support_x.clone().requires_grad_()
    predictor, alive = learner.adapt(support, episode.support_y), weakref.ref(support)
    del support
    gc.collect()
    assert alive() is None
    assert not any(tensor.requires_grad for tensor in predictor.state_dict(keep_vars=True).values())
    assert all(weight.grad is None for weight in learner.parameters())


def test_parameters_are_the_models_own_and_the_preconditioners():
    model, gap = MLP(1, 1), fewstep.GAP()
    learner = fewstep.MAML(model, preconditioner=gap)
    assert list(map(id, learner.parameters())) == list(map(id, [*model.parameters(), *gap.parameters()]))
    assert [m.shape for m in gap.parameters()] == [(40,)]


def test_one_instance_given_to_two_learners_is_not_shared():
    gap = fewstep.GAP()
    first, second = (fewstep.MAML(MLP(1, 1, hidden=(n, n)), preconditioner=gap) for n in (4, 6))
    assert [len(next(learner.preconditioner.parameters())) for learner in (first, second)] == [4, 6]


def test_gap_acts_on_hidden_weights_by_default():
    learner = fewstep.MAML(Conv4(1, 5), preconditioner=fewstep.GAP())
    sizes = {name: len(diagonal) for name, diagonal in learner.preconditioner.diagonals().items()}
    assert sizes == {f"body.{block}.conv.weight": size for block, size in enumerate([9, 64, 64, 64])}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("head", {"head.weight", "head.bias"}),
        (["*.bias", "!head.*"], {"body.0.bias", "body.2.bias"}),
        ("!body", {"head.weight", "head.bias"}),
        (["body.[02].weight"], {"body.0.weight", "body.2.weight"}),
    ],
)
def test_patterns_choose_what_adapts_but_everything_is_meta_learned(patterns, expected):
    learner, episode = mlp_learner(adapted=patterns), regression()
    adapted = learner.adapt(*episode[:2]).model.state_dict()
    assert {name for name, weight in learner.model.named_parameters() if not weight.equal(adapted[name])} == expected
    learner.meta_loss(episode).backward()
    assert all(weight.grad.abs().sum() > 0 for weight in learner.parameters())


def test_patterns_choose_what_is_preconditioned():
    learner = mlp_learner(preconditioner=fewstep.GAP(), preconditioned="*.weight", adapted="!body.0")
    assert list(learner.preconditioner.learned()) == ["body.2.weight", "head.weight"]


def test_a_preconditioner_with_nothing_to_act_on_says_so():
    with pytest.warns(UserWarning, match="plain MAML"):
        fewstep.MAML(nn.Linear(3, 3), preconditioner=fewstep.GAP())


def test_learner_survives_copying():
    learner, episode = spread_m(mlp_learner(preconditioner=fewstep.GAP())), regression()
    assert_close(meta_gradient(copy.deepcopy(learner), episode), meta_gradient(learner, episode))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fewstep.MAML(nn.ReLU()), "nothing to train"),
        (lambda: fewstep.MAML(nn.Linear(2, 2).requires_grad_(False)), "nothing to train"),
        (lambda: fewstep.MAML(nn.LazyLinear(2)), "Run one batch"),
        (lambda: fewstep.MAML(nn.Linear), "instance of torch.nn.Module"),
        (lambda: fewstep.MAML(nn.Linear(2, 2), steps=-1), "steps"),
        (lambda: fewstep.MAML(nn.Linear(2, 2), loss="mse"), "function"),
        (lambda: mlp_learner(adapted="haed"), "'haed' matches no parameter.*head.weight"),
        (lambda: mlp_learner(adapted=[]), "nothing to adapt"),
        (lambda: mlp_learner(preconditioned="head"), "no preconditioner"),
        (lambda: mlp_learner(preconditioner=fewstep.GAP), "instance"),
        (lambda: mlp_learner(normalization="suport"), "Did you mean 'support'"),
        (lambda: mlp_learner().adapt(torch.zeros(4, 3), torch.zeros(3, 1)), "same number of examples"),
        (lambda: mlp_learner().adapt(torch.zeros(0, 3), torch.zeros(0, 1)), "at least one"),
        (lambda: mlp_learner().adapt([[1.0, 2, 3]], [[1.0]]), "must be tensors"),
        (lambda: mlp_learner().adapt(*regression()[:2], steps=-1), "steps"),
        (lambda: mlp_learner().meta_loss([regression()]), "fewstep.Episode"),
        (lambda: fewstep.MAML(MLP(3, 1), nn.MSELoss(reduction="none")).meta_loss(regression()), "one number"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(fewstep.FewstepError, match=message):
        build()
