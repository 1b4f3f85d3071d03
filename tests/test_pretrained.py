"""Pretrained backbones, against transformers, and under every kind of learner."""

import json
import shutil
import sys

import pytest
import torch
from helpers import NAMES, TINY, pictures, write_classes
from torch.testing import assert_close

import fewstep
from fewstep.models.pretrained_net import Pretrained


@pytest.mark.parametrize(("kind", "size"), [("dinov2", 32), ("vit", 48), ("vit", 64), ("resnet", 37), ("basic", 32)])
def test_the_features_are_those_of_transformers(kind, size, published):
    folder, theirs = published(kind)
    x = torch.rand(3, 3, size, size)
    scaled = (x - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)
    maps = theirs(scaled, **{"interpolate_pos_encoding": True} if kind == "vit" else {}).last_hidden_state
    expected = 8 * torch.nn.functional.normalize(maps[:, 0] if maps.ndim == 3 else maps.mean((2, 3)))
    for blocks in (0, 1):
        ours = fewstep.models.pretrained(folder, image_size=size, blocks=blocks)
        assert_close(ours(x), expected, atol=1e-4, rtol=1e-4)
        assert_close(ours(ours.trunk(x)), ours(x))


@pytest.mark.parametrize(
    ("kind", "method"),
    [("dinov2", "gap"), ("resnet", "gap-proto-maml"), ("vit", "ridge"), ("vit", "classical-fc"), ("resnet", "reptile")],
)
def test_a_run_trains_the_last_block_and_outlives_its_backbone(
    kind, method, published, as_json, fewstep_cli, tmp_path, monkeypatch
):
    folder, run = shutil.copytree(published(kind)[0], tmp_path / "backbone"), tmp_path / "run"
    data, through, trunk = write_classes(tmp_path / "data", NAMES), [], Pretrained.trunk
    monkeypatch.setenv("FEWSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Pretrained, "trunk", lambda self, x: through.append(len(x)) or trunk(self, x))
    command = ["train", "--data", data, "--backbone", folder, "--method", method, "--image-size", 32, *TINY]
    command += ["--out", run, "--test-steps", 5]
    command += ["--blocks", 0 if method == "ridge" else 1]
    assert fewstep_cli(*command)[0] == 0
    assert sum(through[:9]) == 15 * 8  # each image once. The rest are for the baseline and the report's picture
    before = fewstep.models.pretrained(folder, image_size=32).body.state_dict()
    shutil.rmtree(folder)

    learner = fewstep.load_learner(run)
    moved = {
        int(name.split(".")[0])
        for name, tensor in learner.model.body.state_dict().items()
        if not tensor.equal(before[name])
    }
    assert moved == (set() if method == "ridge" else {3} if kind == "resnet" else {2, 3})
    assert ("The learned M" in pictures(run)) == ("gap" in method)
    through.clear()
    score = as_json("evaluate", run)
    assert through == []
    tasks = fewstep.data.ImageSet.read(data, size=32).tasks("test", queries=5)
    assert fewstep.evaluate(learner, tasks, episodes=3, steps=5).mean == pytest.approx(score["mean"])
    assert fewstep_cli(*command, "--iterations", 5)[0] == 0
    assert as_json("adapt", run, data, "--out", tmp_path / "model")["classes"] == 15


def test_a_backbone_that_cannot_be_used(published, fewstep_cli, tmp_path, monkeypatch):
    folder, data = shutil.copytree(published("vit")[0], tmp_path / "vit"), write_classes(tmp_path / "data", "ab", 1)

    def message(source, *flags):
        status, _, err = fewstep_cli("adapt", source, data, "--out", tmp_path / "model", *flags)
        assert (status, (tmp_path / "model").exists()) == (1, False)
        return err

    assert "must be meta-trained first" in message(folder, "--method", "gap")
    config = json.loads((folder / "config.json").read_text())
    for change, words in (
        ({"model_type": "bert"}, "'bert', which is not supported"),
        ({"hidden_size": 24}, "do not fit"),
    ):
        (folder / "config.json").write_text(json.dumps(config | change))
        assert words in message(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickles are not read" in message(folder)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install 'fewstep[pretrained]'" in message("facebook/dinov2-small")


def test_a_hub_name_is_fetched_file_by_file(published, monkeypatch):
    folder, asked = published("dinov2")[0], set()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: asked.add(name) or str(folder / file))
    x = torch.rand(1, 3, 224, 224)
    assert fewstep.models.pretrained("some/model")(x).equal(fewstep.models.pretrained(folder)(x))
    assert asked == {"some/model"}
