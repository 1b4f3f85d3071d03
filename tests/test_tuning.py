"""Tuning a pretrained backbone's adapters on photos, and meta-learning that tuning."""

import copy
import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import NAMES, TINY, pictures, write_classes
from tiny_encoder import sentences
from torch.testing import assert_close

import fewstep
from fewstep.data.episode import Episode
from fewstep.data.images.augmentation import random_views
from fewstep.deploy import selection
from fewstep.experiments.resolve import resolve
from fewstep.learners import tuning
from fewstep.learners.tuning import TuningLearner, prototype_loss


def backbone(published, kind="dinov2", size=32):
    return fewstep.models.pretrained(published(kind)[0], image_size=size)


def task(dtype=torch.float32):
    y = torch.arange(3).repeat_interleave(4)
    x = (0.6 * torch.rand(3, 3, 32, 32)[y.repeat(2)] + 0.4 * torch.rand(24, 3, 32, 32)).to(dtype)
    return Episode(x[:12], y, x[12:], y)


@pytest.fixture
def hub(published, monkeypatch):
    """The tiny DINOv2 under every hub name."""
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: str(published("dinov2")[0] / file))


@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet"])
def test_adapters_start_by_changing_nothing_and_fold_in(kind, published):
    model, x = backbone(published, kind), torch.rand(3, 3, 32, 32)
    before, names = model(x), list(model.state_dict())
    model.add_adapters(2)
    assert model(x).equal(before)
    for weight in model.adapters.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    changed = model(x)
    assert (changed - before).abs().max() > 0.1
    model.fold_adapters()
    assert_close(model(x), changed, atol=1e-4, rtol=1e-4)
    assert list(model.state_dict()) == names


def test_the_loss_against_a_loop(float64):
    features, y = F.normalize(torch.randn(7, 5), dim=1), [0, 0, 0, 2, 2, 3, 3]
    total = 0
    for row, label in enumerate(y):
        means = {c: sum(features[at] for at in range(7) if y[at] == c and at != row) for c in set(y)}
        odds = {c: math.exp(10 * features[row] @ mean / mean.norm()) for c, mean in means.items()}
        total -= math.log(odds[label] / sum(odds.values())) / 7
    assert prototype_loss(features, F.one_hot(torch.tensor(y)).bool()).item() == pytest.approx(total)


def test_plain_tuning_is_adam_and_then_half_of_the_way_back(published, float64, monkeypatch):
    monkeypatch.setattr(tuning, "random_views", lambda x, random: x)
    (x, y, queries, _), model = task(torch.float64), backbone(published).double()
    learner = TuningLearner(copy.deepcopy(model), steps=4, lr=0.01, norm_factor=2)
    model.add_adapters(8)
    weights = dict(model.adapters.named_parameters())
    groups = [{"params": [each], "lr": 0.02 if "offsets" in name else 0.01} for name, each in weights.items()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 4)
    for _ in range(4):
        optimizer.zero_grad()
        prototype_loss(F.normalize(model(x), dim=1), F.one_hot(y).bool()).backward()
        optimizer.step()
        schedule.step()
    for name, weight in weights.items():
        weight.data *= 1 if "down" in name else 0.5
    before = learner.model(queries)
    assert_close(learner.adapt(x, y).model(queries), model(queries), atol=1e-6, rtol=1e-6)
    assert learner.model(queries).equal(before)
    assert (model(queries) - before).abs().max() > 0.1


def test_with_one_step_the_meta_gradient_of_the_rates_and_of_gap_is_exact(published, float64):
    learner, episode = TuningLearner(backbone(published).double(), 1, 0.02, rule=fewstep.GAP()), task(torch.float64)

    def loss():
        torch.manual_seed(0)
        return learner.meta_loss(episode)

    loss().backward()
    for weight in (learner.lr, list(learner.preconditioner.parameters())[-1]):
        direction, values = torch.randn_like(weight), []
        for move in (1e-5, -2e-5):
            weight.data += move * direction
            values.append(loss().item())
        weight.data += 1e-5 * direction
        assert abs(values[0] - values[1]) > 1e-9
        assert (weight.grad * direction).sum().item() == pytest.approx((values[0] - values[1]) / 2e-5, rel=1e-4)


def test_views_are_never_mirrored_and_keep_their_hue():
    x = torch.zeros(200, 3, 16, 16)
    x[:, 0, :, :8] = 0.8
    views = random_views(x, np.random.default_rng(0))
    assert (views[:, 0, :, :8].mean((1, 2)) > views[:, 0, :, 8:].mean((1, 2))).all()
    assert views[:, 1].equal(views[:, 2]) and (views[:, 0] >= views[:, 1]).all()
    assert len(views.flatten(1).unique(dim=0)) == 200


def test_the_work_grows_slower_than_the_photos(published):
    learner = TuningLearner(backbone(published))
    small, large = (learner.work(F.one_hot(torch.arange(count) % 40).bool()) for count in (100, 1000))
    assert small < large < 4 * small


def test_adapt_tunes_by_default_and_never_on_a_photo_that_it_scores(published, monkeypatch, tmp_path):
    (x, y, queries, _), folder, seen, tuned = task(), published("dinov2")[0], [], TuningLearner.tuned

    def spy(self, take, members, *rest):
        seen.append({each.sum().item() for each in take(range(len(members)))})
        return tuned(self, take, members, *rest)

    monkeypatch.setattr(TuningLearner, "tuned", spy)
    frozen = fewstep.adapt(folder, list(x), y, image_size=32, tune=False)
    assert seen == []
    model = fewstep.adapt(folder, list(x), y, image_size=32)
    *folds, everything = sorted(seen, key=len)
    assert (len(everything), model.summary["tested"], model.summary["tuned"]) == (12, 12, True)
    assert sorted(photo for fold in folds for photo in everything - fold) == sorted(everything)
    assert not model.extractor(queries).allclose(frozen.extractor(queries), atol=0.01)
    assert list(model.extractor.state_dict()) == list(frozen.extractor.state_dict())
    model.save(tmp_path / "model.fewstep")
    assert_close(fewstep.load(tmp_path / "model.fewstep")(queries), model(queries))
    assert_close(fewstep.adapt(folder, list(x), y, image_size=32)(queries), model(queries))


def test_single_examples_are_apart_if_their_mean_cosine_is_low():
    def apart(cosine, y):
        features = torch.cat([torch.eye(len(y)) * (1 - cosine) ** 0.5, torch.full((len(y), 1), cosine**0.5)], 1)
        return selection.single_examples_are_apart(7 * features, torch.tensor(y))

    assert [apart(0.24, [0, 1, 2]), apart(0.26, [0, 1, 2])] == [True, False]
    assert [apart(0, [0, 1, 2, 2]), apart(0, [0, 1, 1, 2, 2])] == [True, False]


@pytest.mark.parametrize(("limit", "tune", "tuned"), [(1, None, False), (-1, None, True), (1, True, True)])
def test_single_photos_that_are_apart_are_tuned_on_only_if_asked(limit, tune, tuned, published, monkeypatch):
    monkeypatch.setattr(selection, "_APART", limit)
    x, y, *_ = task()
    summary = fewstep.adapt(published("dinov2")[0], list(x[::4]), y[::4], image_size=32, tune=tune).summary
    assert (summary["tuned"], "not tuned" in " ".join(summary["notes"])) == (tuned, not tuned)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("facebook/dinov2-small", "maml", "tuning")),
        ({"method": "gap"}, ("facebook/dinov2-small", "gap", "tuning")),
        ({"method": "ridge"}, ("facebook/dinov2-small", "ridge", "head")),
        ({"method": "gap", "blocks": 2}, ("facebook/dinov2-small", "gap", "maml")),
        ({"backbone": "conv4"}, ("conv4", "ridge", "head")),
        ({"width": 16, "method": "gap"}, ("conv4", "gap", "maml")),
        ({"image_size": 28}, ("conv4", "ridge", "head")),
    ],
)
def test_the_defaults_for_photos(settings, expected, hub, tmp_path):
    flags = {"data": write_classes(tmp_path / "data", "ab", 1), **settings}
    config = resolve(None, flags)
    assert (config["backbone"], config.method.name, config.method.family) == expected
    assert resolve(None, {"data": flags["data"]}, earlier=config)["backbone"] == config["backbone"]


def test_a_run_that_began_under_other_defaults_keeps_them(hub, tmp_path):
    flags = {"data": write_classes(tmp_path / "data", "ab", 1)}
    for given, then in (
        ({}, {"backbone": "conv4", "method": "gap"}),
        ({"backbone": "some/model"}, {"method": "ridge", "blocks": 1}),
        ({}, {}),
        ({"backbone": "some/model", "method": "gap"}, {"blocks": 1}),
    ):
        earlier = resolve(None, flags | given | then)
        assert resolve(None, flags | given, earlier=earlier) == earlier


def test_without_the_extra_train_says_how_to_go_on(fewstep_cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    status, _, err = fewstep_cli("train", "--data", write_classes(tmp_path / "data", NAMES), "--out", tmp_path / "run")
    assert status == 1
    assert "fewstep[pretrained]" in err and "--backbone conv4" in " ".join(err.split())


@pytest.mark.parametrize("method", ["gap", "meta-curvature"])
def test_a_run_of_tuning(method, published, fewstep_cli, as_json, tmp_path):
    folder, run = shutil.copytree(published("dinov2")[0], tmp_path / "backbone"), tmp_path / "run"
    data = write_classes(tmp_path / "data", NAMES)
    command = ["train", "--data", data, "--backbone", folder, "--method", method, "--image-size", 32, *TINY]
    status, out, err = fewstep_cli(*command, "--out", run)
    assert status == 0, err
    assert "the frozen backbone" in out and "Against simple baselines" in pictures(run)
    shutil.rmtree(folder)
    latest = fewstep.load_learner(run, checkpoint="latest")
    assert latest.lr.abs().max() > 0 and any(each.up.any() for each in latest.model.adapters.layers[1:2])
    assert fewstep_cli(*command, "--out", run, "--iterations", 5)[0] == 0
    assert as_json("evaluate", run, "--steps", 2)["steps"] == 2
    assert as_json("evaluate", run, "--without-preconditioner")["without_preconditioner"]
    shutil.copy(run / "latest.safetensors", run / "best.safetensors")
    assert as_json("diagnose", run)["travel"] > 0
    new = write_classes(tmp_path / "new", "xyz", 2)
    assert as_json("adapt", run, new, "--out", tmp_path / "model.fewstep")["classes"] == 3
    assert fewstep.load(tmp_path / "model.fewstep").extractor.adapters is None


def test_tuning_is_compared_with_a_head_on_the_same_tasks(hub, as_json, tmp_path):
    flags = ["--data", write_classes(tmp_path / "data", NAMES), "--image-size", 32, "--seeds", 0, *TINY[:-2]]
    found = as_json("compare", "--methods", "gap", "ridge", *flags, "--test-steps", 1, "--out", tmp_path / "both")
    assert len(found["differences"]) == 1


def test_a_run_that_only_harms_ends_as_the_frozen_backbone(published, tmp_path):
    data, folder = write_classes(tmp_path / "data", NAMES), published("dinov2")[0]
    sizes = {"image_size": 32, "iterations": 2, "validation_episodes": 6, "test_episodes": 4}
    result = fewstep.train(data=data, backbone=folder, inner_lr=30.0, out=tmp_path / "run", **sizes)
    assert (result.iteration, result.mean) == (0, pytest.approx(result.baselines[0].score.mean))
    x, y, queries, _ = task()
    ours, frozen = (
        fewstep.adapt(result.folder, list(x), y),
        fewstep.adapt(folder, list(x), y, image_size=32, tune=False),
    )
    assert_close(ours(queries), frozen(queries))


def test_the_tuning_of_text_is_meta_learned_too(encoder, tmp_path):
    topics = [" ".join(f"{letter}{other}" for other in "abcd") for letter in "efghijklmnopqrs"]
    pairs = list(zip(*sentences(6, topics), strict=True))
    sizes = {"shots": 2, "iterations": 2, "validation_episodes": 2, "test_episodes": 2}
    result = fewstep.train(data=pairs, backbone=encoder, method="gap", out=tmp_path / "run", **sizes)
    assert json.loads((result.folder / "config.json").read_text())["config"]["rank"] == 8
    assert fewstep.load_learner(result.folder, checkpoint="latest").lr.abs().max() > 0
    assert fewstep.adapt(result.folder, *sentences(2), tune=True).summary["tuned"]
