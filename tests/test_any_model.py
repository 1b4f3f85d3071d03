import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import zoo
from helpers import classification, distance, fine_tuned, finite_differences, meta_gradient, spread_m
from torch import nn
from torch.testing import assert_close

import fewstep

MODELS = zoo.TRACEABLE | zoo.DATA_DEPENDENT


def gap_learner(model):
    return spread_m(fewstep.MAML(model, steps=2, lr=0.1, preconditioner=fewstep.GAP(tau=1e-8)))


def check_against_oracles(learner, episode):
    expected = fine_tuned(learner, episode)(episode.query_x.clone())
    assert_close(learner.meta_loss(episode), F.cross_entropy(expected, episode.query_y))
    assert_close(learner.adapt(*episode[:2])(episode.query_x.clone()), expected.detach())
    computed = meta_gradient(learner, episode)
    directions = torch.randn(6, len(computed))
    assert distance(directions @ computed, finite_differences(learner, episode, directions, 1e-7)) < 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_adapts_as_fine_tuning_does_and_differentiates_twice(name, float64):
    check_against_oracles(gap_learner(MODELS[name]()), classification((4, 6)))


@pytest.mark.parametrize("name", MODELS)
def test_float32_kernels_agree(name):
    """PyTorch picks fused kernels in float32 that it never uses in float64."""
    learner, episode = gap_learner(MODELS[name]()), classification((4, 6))
    learner.preconditioner.tau = 0.01
    single, predictions = meta_gradient(learner, episode), learner.adapt(*episode[:2])(episode.query_x.clone())
    wide = fewstep.Episode(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in episode))
    assert distance(single, meta_gradient(learner.double(), wide)) < 1e-3
    assert distance(predictions, learner.adapt(*wide[:2])(wide.query_x)) < 1e-3


@pytest.mark.parametrize("sparse", [False, True])
def test_embeddings(sparse, float64):
    model = zoo.Wrapped(lambda m, x: m.table(x).mean(1).tanh(), 5, table=nn.Embedding(7, 5, sparse=sparse))
    _, labels, _, query_labels = classification(())
    episode = fewstep.Episode(torch.randint(7, (6, 4)), labels, torch.randint(7, (9, 4)), query_labels)
    check_against_oracles(gap_learner(model), episode)


def test_tied_weights_have_one_preconditioner_and_stay_tied():
    learner = fewstep.MAML(zoo.tied(), preconditioner=fewstep.GAP(), preconditioned="5.weight")
    assert list(learner.preconditioner.learned()) == ["3.weight"]
    adapted = learner.adapt(*classification((4, 6))[:2]).model
    assert adapted[3].weight is adapted[5].weight


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_by_hook():
    def learner(norm):
        torch.manual_seed(0)
        return fewstep.MAML(zoo.dense(norm(nn.Linear(5, 5))), steps=2, lr=0.1)

    episode = classification((4, 6))
    hooked, parametrized = learner(nn.utils.weight_norm), learner(nn.utils.parametrizations.weight_norm)
    assert_close(meta_gradient(hooked, episode), meta_gradient(parametrized, episode))
    assert_close(hooked.adapt(*episode[:2])(episode.query_x), parametrized.adapt(*episode[:2])(episode.query_x))


@pytest.mark.parametrize("kind", [zoo.Closing, zoo.Hooked])
def test_closures_follow_the_predictor(kind, float64):
    learner, episode = gap_learner(kind()), classification((4, 6))
    assert list(learner.preconditioner.learned()) == ["body.weight"]
    loss = learner.meta_loss(episode)
    predictor = learner.adapt(*episode[:2])
    nn.init.zeros_(learner.model.body.weight)
    assert_close(F.cross_entropy(predictor(episode.query_x), episode.query_y), loss.detach())


def test_activation_checkpointing_is_refused():
    def features(m, x):
        return torch.utils.checkpoint.checkpoint(m.layer, x.mean(1), use_reentrant=False)

    with pytest.raises(RuntimeError, match="activation checkpointing"):
        fewstep.MAML(zoo.Wrapped(features, 5, layer=nn.Linear(6, 5))).meta_loss(classification((4, 6)))


def test_a_layer_that_writes_on_its_weight_leaves_the_learner_alone():
    model = zoo.Wrapped(lambda m, x: m.table(x), 5, table=nn.Embedding(3, 5, max_norm=0.1))
    before = model.table.weight.clone()
    fewstep.MAML(model).adapt(torch.arange(3), torch.arange(3))
    assert model.table.weight.equal(before)


def test_dropout_is_on_in_training_and_off_in_adapting():
    learner, episode = gap_learner(zoo.dense(nn.Dropout(0.5))), classification((4, 6))
    assert learner.meta_loss(episode) != learner.meta_loss(episode)
    generator = torch.get_rng_state()
    predictions = learner.adapt(*episode[:2])(episode.query_x)
    assert torch.get_rng_state().equal(generator)
    assert_close(F.cross_entropy(predictions, episode.query_y), learner.eval().meta_loss(episode).detach())


def test_buffers_follow_training_but_not_adapting():
    model = zoo.dense(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)))
    learner, episode = fewstep.MAML(model, steps=2, lr=0.5), classification((4, 6))
    before = next(model.buffers()).clone()
    learner.adapt(*episode[:2])
    assert next(model.buffers()).equal(before)
    learner.meta_loss(episode).backward()
    assert not next(model.buffers()).equal(before)


def test_the_model_is_restored_after_it_raises():
    learner = fewstep.MAML(zoo.dense(nn.BatchNorm1d(5)))
    weights = list(map(id, learner.parameters()))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        learner.adapt(*classification((7,))[:2])
    assert list(map(id, learner.parameters())) == weights
    assert all(module.training for module in learner.modules())
