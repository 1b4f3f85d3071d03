"""Fitting a classical model's head to its features together with the probabilities of its training classes."""

import json

import numpy as np
import pytest
import torch
from scipy.special import softmax
from test_pooled_features import SMALL, photos
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.cli.main import main
from fewstep.experiments.resolve import resolve
from fewstep.experiments.run import open_run
from fewstep.models.class_probabilities import with_class_probabilities

SHORT = SMALL | {"validation_episodes": 2, "test_episodes": 20, "engine": "plain"}


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 6)).double()


def test_a_worked_example():
    logits = 2 * torch.tensor([[0.36, 0.64]]).log()
    assert_close(with_class_probabilities(torch.tensor([[6.0, 8.0]]), logits), torch.tensor([[6.0, 8.0, 6.0, 8.0]]))


def test_a_certain_class_and_zero_features_have_finite_gradients():
    features = torch.tensor([[0.0, 0.0], [1.0, 2.0]], requires_grad=True)
    logits = torch.tensor([[1.0, 2.0], [1e4, -1e4]], requires_grad=True)
    gradients = torch.autograd.grad(with_class_probabilities(features, logits).sum(), [features, logits])
    assert all(each.isfinite().all() for each in gradients)


def test_adapting_and_evaluating_match_the_nearest_mean_in_numpy():
    model = classifier()
    learner = fewstep.Classical(model, head=fewstep.heads.Prototypes(), class_probabilities=True).double()
    x, y = 3 * torch.randn(206, 3, dtype=torch.float64), torch.arange(6) % 3
    features, logits = model[:2](x).detach().numpy(), model(x).detach().numpy()
    both = np.hstack([features, np.linalg.norm(features, axis=1)[:, None] * np.sqrt(softmax(logits / 2, 1))])
    means = both[:6].reshape(2, 3, -1).mean(0)
    expected = torch.from_numpy((both[6:, None] ** 2 - (both[6:, None] - means) ** 2).sum(-1))
    assert_close(learner.adapt(x[:6], y)(x[6:]), expected)
    assert fewstep.evaluate(learner, [(x[:6], y, x[6:], expected.argmax(1))]).mean == 1


def test_the_training_loss_is_the_same():
    batch = torch.randn(12, 3, dtype=torch.float64), torch.arange(12) % 6
    plain, extended = (
        fewstep.Classical(classifier(), regularizer=fewstep.measures.r_fc, class_probabilities=on).meta_loss(batch)
        for on in (False, True)
    )
    assert plain == extended


def test_a_model_that_returns_no_logits_is_refused():
    learner = fewstep.Classical(nn.Sequential(*classifier(), nn.Unflatten(1, (2, 3))), class_probabilities=True)
    with pytest.raises(fewstep.FewstepError, match="logits of shape"):
        learner.adapt(torch.randn(2, 3, dtype=torch.float64), torch.arange(2))


@pytest.mark.parametrize("normalization", ["running", "support"])
@pytest.mark.parametrize("on", [True, False])
def test_a_saved_model_has_the_features_that_its_run_was_scored_with(on, normalization, tmp_path):
    settings = SHORT | {"class_probabilities": on, "normalization": normalization}
    run = fewstep.train("mini-imagenet-best", out=tmp_path / "run", data=photos(10), **settings)
    images, labels = map(list, zip(*photos(3, first=10), strict=True))
    fewstep.adapt(run.folder, images, labels).save(tmp_path / "model.fewstep")
    model, learner = fewstep.load(tmp_path / "model.fewstep"), open_run(run.folder).learner()[0]
    x = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
    features = learner.feature_extractor()(learner.adapt(x, torch.arange(12) // 4).model, x)
    assert features.shape[1] == 8 + on * len(open_run(run.folder).split()["train"])
    assert_close(model.extractor(x), features)


def test_evaluate_can_switch_it_off(tmp_path, capsys):
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).normal(size=(600, 5)), y=np.arange(600) // 20)
    settings = {"data": tmp_path / "d.npz", "method": "classical", "iterations": 5, "validate_every": 5, "width": 4}
    settings |= {"validation_episodes": 2, "test_episodes": 20, "engine": "plain"}
    extended, plain = (
        fewstep.train(out=tmp_path / str(on), class_probabilities=on, **settings) for on in (True, False)
    )
    capsys.readouterr()
    main(["evaluate", str(extended.folder), "--no-class-probabilities", "--json"])
    assert json.loads(capsys.readouterr().out)["mean"] == plain.score.mean != extended.score.mean


def test_the_papers_recipes_and_class_folders_go_without():
    recipes = ["cifar-fs", "mini-imagenet-best", "cifar-fs-paper-r2d2", "images"]
    found = [resolve(name, {"method": "classical", "data": "photos"})["class_probabilities"] for name in recipes]
    assert found == [True, True, False, False]


def test_a_pretrained_backbone_is_refused():
    with pytest.raises(fewstep.FewstepError, match="built-in backbones"):
        resolve("images", {"method": "classical", "data": "photos", "backbone": "a/b", "class_probabilities": True})
