"""Frozen parameters are written once, beside the checkpoints."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import regression
from torch import nn
from torch.testing import assert_close

import fewstep
from fewstep.training import checkpoints, frozen_weights


def make_learner(seed=0):
    """It has 1 MiB of frozen weights."""
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(3, 512), nn.Tanh(), nn.Linear(512, 512)).requires_grad_(False)
    return fewstep.MAML(nn.Sequential(body, nn.Linear(512, 1)), F.mse_loss, steps=1, lr=0.001)


def fit(folder, iterations, learner=None, callback=None):
    torch.manual_seed(1)
    tasks, learner = [regression(), regression()], learner or make_learner()
    trainer = fewstep.Trainer(learner, tasks, 1, engine="plain")
    trainer.fit(iterations, validation=tasks, validate_every=1, out=folder, callback=callback)
    return learner


def companion(folder):
    (path,) = folder.glob("frozen-*.safetensors")
    return path


def test_they_are_written_once_and_every_checkpoint_gives_the_whole_learner(tmp_path, monkeypatch):
    written, write = [], frozen_weights.write_whole
    monkeypatch.setattr(frozen_weights, "write_whole", lambda *arguments: written.append(write(*arguments)))
    fit(tmp_path / "first", 2)
    folder = shutil.move(tmp_path / "first", tmp_path / "moved")
    resumed, whole = fit(folder, 4, make_learner(seed=5)), fit(None, 4)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert_close(checkpoints.load(folder / "latest.safetensors").tensors["learner"], whole.state_dict(), rtol=0, atol=0)
    assert len(written) == 1
    assert companion(folder).stat().st_size > 2**20
    assert (folder / "latest.safetensors").stat().st_size < 50_000
    assert (folder / "best.safetensors").stat().st_size < 4000
    (tmp_path / "link").symlink_to(folder / "best.safetensors")
    fewstep.load_weights(other := make_learner(seed=6), tmp_path / "link")
    assert_close(other.model[0].state_dict(), whole.model[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[3, 5].add_(1),
        lambda weight: weight.data.mul_(0.99),
        lambda weight: setattr(weight, "data", weight.index_fill(0, torch.tensor(7), 0)),
    ],
    ids=["one value", "through data", "new data"],
)
def test_a_frozen_weight_that_changes_is_saved_again(change, tmp_path):
    learner = make_learner()
    fit(tmp_path, 3, learner, lambda done, *_: done == 2 and change(learner.model[0][2].weight))
    assert not learner.model[0][2].weight.equal(make_learner().model[0][2].weight)
    assert_close(fit(tmp_path, 3).state_dict(), learner.state_dict(), rtol=0, atol=0)
    fewstep.load_weights(other := make_learner(), tmp_path / "latest.safetensors")
    assert_close(other.state_dict(), learner.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("harm", "message"), [("flip", "damaged"), ("swap", "is not the file"), ("delete", "missing")])
def test_a_lost_or_damaged_file_is_named(harm, message, tmp_path):
    fit(folder := tmp_path / "run", 1)
    path = companion(folder)
    if harm == "flip":
        path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    elif harm == "swap":
        fit(tmp_path / "other", 1, make_learner(seed=2))
        shutil.copy(companion(tmp_path / "other"), path)
    else:
        path.unlink()
    for act in (lambda: fit(folder, 2), lambda: fewstep.load_weights(make_learner(), folder / "best.safetensors")):
        with pytest.raises(fewstep.FewstepError, match=f"{path.name} .*{message}"):
            act()


def test_a_file_that_is_deleted_during_training_is_written_again(tmp_path):
    learner = fit(tmp_path, 2, callback=lambda *_: companion(tmp_path).unlink())
    assert_close(checkpoints.load(tmp_path / "latest.safetensors").tensors["learner"], learner.state_dict())


def test_a_checkpoint_that_holds_its_frozen_weights_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(frozen_weights, "MIN_BYTES", 2**30)
        fit(tmp_path, 1)
    assert not list(tmp_path.glob("frozen-*"))
    assert_close(fit(tmp_path, 2, make_learner(seed=3)).state_dict(), fit(None, 2).state_dict(), rtol=0, atol=0)
    assert companion(tmp_path).exists()
