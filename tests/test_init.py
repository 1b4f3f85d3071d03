import json
import shutil

import pytest
import safetensors.torch
import torch
from helpers import NAMES, write_classes
from torch.testing import assert_close

import fewstep
from fewstep.cli.main import main
from fewstep.models import ResNet18

FLAGS = ["--engine", "plain", "--iterations", 1, "--validation-episodes", 2, "--test-episodes", 2, "--ways", 2]
FLAGS += ["--queries", 1, "--test-queries", 1, "--image-size", 16, "--batch-size", 1, "--backbone", "resnet18"]
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), NAMES[:6], 3)


@pytest.fixture(scope="module")
def classical(photos, tmp_path_factory):
    run = tmp_path_factory.mktemp("classical")
    command = ["train", "--data", photos, *FLAGS, "--width", 2, "--method", "classical-fc", "--seed", 5, "--out", run]
    assert main(list(map(str, command))) == 0
    return run


@pytest.fixture(scope="module")
def timm(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("timm"), ResNet18(3, 10)
    weights = model.body.state_dict() | {f"fc.{name}": tensor for name, tensor in model.head.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": MEAN, "std": STD}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def body(run):
    return dict(fewstep.load_learner(run).model.body.named_parameters())


def test_resnet18_has_the_published_size_and_names():
    with torch.device("meta"):
        model = ResNet18(3, 1000)
        assert ResNet18(1, None, width=8)(torch.empty(2, 1, 28, 28)).shape == (2, 64)
    assert sum(weight.numel() for weight in model.parameters()) == 11_689_512
    assert model.body.state_dict()["layer2.0.downsample.1.running_var"].shape == (128,)


def test_a_run_starts_from_another_and_then_needs_it_no_more(classical, photos, tmp_path, fewstep_cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = shutil.copytree(classical, tmp_path / "runs" / "old")
    command = ["train", "--data", photos, *FLAGS, "--width", 2, "--method", "maml", "--lr", 0, "--init", "runs/old"]
    command += ["--steps", 0, "--test-steps", 0]
    status, out, err = fewstep_cli(*command)
    assert (status, "ImageNet" in out, "Left out" in out + err) == (0, False, False)
    shutil.rmtree(old)
    assert fewstep_cli(*command, "--iterations", 2)[0] == 0
    assert_close(body("run"), body(classical))
    assert "is not a folder. Give a run" in " ".join(fewstep_cli(*command, "--out", "new")[2].split())


def test_a_start_that_has_seen_the_held_out_classes_is_refused(classical, photos, tmp_path, fewstep_cli):
    flags = ["--width", 2, "--method", "protonet", "--init", classical, "--split-seed", 2, "--out", tmp_path]
    status, _, err = fewstep_cli("train", "--data", photos, *FLAGS, *flags)
    assert (status, "give its --split-seed" in " ".join(err.split())) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--width", 4], "with --width 4. Give --width 2"),
        (["--width", 2, "--backbone", "conv4", "--channels", 1], "Give --backbone resnet18 --channels 3"),
        (["--backbone", "facebook/dinov2-small"], "Leave one out"),
        (["--width", 2, "--init", "timm/resnet18.a1_in1k"], "Give --width 64"),
    ],
)
def test_a_mismatch_is_refused(flags, message, classical, photos, tmp_path, fewstep_cli):
    status, _, err = fewstep_cli(
        "train", "--data", photos, *FLAGS, "--init", classical, *flags, "--out", tmp_path / "r"
    )
    assert (status, message in " ".join(err.split()), (tmp_path / "r").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("model.safetensors", b"<html>", "are damaged"),
        ("model.safetensors", safetensors.torch.save({"bn1.bias": torch.zeros(3)}), "bn1.bias is (3,) there and (64,)"),
        ("config.json", b'{"architecture": "resnet50"}', "neither a run nor timm's ResNet-18"),
    ],
    ids=range(3),
)
def test_wrong_published_files_are_refused(name, contents, message, timm, photos, tmp_path, fewstep_cli):
    (folder := tmp_path / "files").mkdir()
    shutil.copy(timm / "config.json", folder)
    (folder / name).write_bytes(contents)
    flags = ["--width", 64, "--init", folder, "--out", tmp_path / "run"]
    assert message in " ".join(fewstep_cli("train", "--data", photos, *FLAGS, *flags)[2].split())


def test_timms_weights_bring_their_scaling_and_a_caveat(timm, photos, tmp_path, fewstep_cli, as_json, monkeypatch):
    command = [
        "train",
        "--data",
        photos,
        *FLAGS,
        "--width",
        64,
        "--method",
        "protonet",
        "--optimizer",
        "sgd",
        "--lr",
        0,
    ]
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.hf_hub_download", lambda name, file: str(timm / file))
        status, out, err = fewstep_cli(*command, "--init", "timm/resnet18.a1_in1k", "--out", tmp_path / "first")
    assert status == 0, err
    run = tmp_path / "second"
    assert fewstep_cli(*command, "--init", tmp_path / "first", "--out", run)[0] == 0
    for text in (out, as_json("evaluate", run)["caveat"], (run / "report.html").read_text(encoding="utf-8")):
        assert "it has seen ImageNet" in text
    published = safetensors.torch.load_file(timm / "model.safetensors")
    assert all(weight.equal(published[name]) for name, weight in body(run).items())
    model, x = fewstep.load_learner(run).model.eval(), torch.rand(2, 3, 16, 16)
    assert_close(model(x), model.forward((x - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)))


def test_an_adapted_resnet18_is_saved_and_exported_with_its_scaling(photos, tmp_path, fewstep_cli):
    flags = ["--width", 2, "--max-ways", 2, "--max-support", 4, "--out", tmp_path / "run"]
    assert fewstep_cli("train", "meta-dataset", "--data", photos, *FLAGS, *flags)[0] == 0
    model, x = fewstep.adapt(tmp_path / "run", photos, method="prototypes"), torch.rand(3, 3, 16, 16)
    model.save(tmp_path / "model")
    loaded = fewstep.load(tmp_path / "model")
    loaded.export(tmp_path / "model.pt2")
    expected = (model.scale * model.heads[0](model.extractor.forward(2 * x - 1)).values).softmax(1)
    assert_close([model(x), loaded(x), torch.export.load(tmp_path / "model.pt2").module()(x)], [expected] * 3)
