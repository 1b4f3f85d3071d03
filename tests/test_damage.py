"""Saved files that were changed, cut or deleted."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from helpers import ROOT, contents
from torch.testing import assert_close

import fewstep
from fewstep.training import checkpoints
from fewstep.training.checkpoint_folder import resumable

FIXTURES = ROOT / "tests" / "fixtures"


def zero_second_half(path):
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))


def test_every_kind_of_tensor_and_header_survives_the_checksum(tmp_path):
    tensors = {
        "half": torch.randn(3, 1, 2).bfloat16().transpose(0, 2),
        "count": torch.tensor(3),
        "mask": torch.tensor([True, False]),
        "empty": torch.zeros(0, 4),
        "one": torch.randn(4, 4)[:1, 1],
    }
    (tmp_path / "file").write_bytes(checkpoints.encode({"a": tensors}, {"x": (0.1, float("inf"), "猫"), "y": {2: 1}}))
    saved = checkpoints.load(tmp_path / "file")
    assert_close(saved.tensors, {"a": tensors}, rtol=0, atol=0)
    assert saved.state == {"x": [0.1, float("inf"), "猫"], "y": {"2": 1}, "format_version": 2}


def test_no_changed_byte_changes_what_is_loaded(tmp_path):
    tensors, path = {"learner": {"a": torch.randn(2, 3), "b": torch.arange(3)}}, tmp_path / "file"
    whole = checkpoints.encode(tensors, {"iteration": 1234})
    for position in range(len(whole)):
        for bits in (1, 3):  # the second turns version 2 into version 1
            path.write_bytes(whole[:position] + bytes([whole[position] ^ bits]) + whole[position + 1 :])
            with pytest.raises(fewstep.FewstepError, match=r"damaged|format version"):
                checkpoints.load(path)


def test_a_file_of_version_2_needs_its_checksum(tmp_path):
    header = {"fewstep": json.dumps({"format_version": 2})}
    safetensors.torch.save_file({"learner/a": torch.ones(2)}, tmp_path / "file", header)
    with pytest.raises(fewstep.FewstepError, match="checksum"):
        checkpoints.load(tmp_path / "file")


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_whose_second_half_is_zeros_is_refused(version, tmp_path):
    path = shutil.copy(FIXTURES / "models-v1" / "dinov2.fewstep", tmp_path / "model")
    if version == 2:
        fewstep.load(path).save(path, overwrite=True)
    assert checkpoints.load(path).state["format_version"] == version
    zero_second_half(path)
    with pytest.raises(fewstep.FewstepError, match=["second half is zeros", "checksum"][version - 1]):
        fewstep.load(path)


@pytest.fixture
def run(tmp_path):
    """It has made 20 iterations."""
    return shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")


@pytest.mark.parametrize(
    ("deleted", "message"),
    [
        (["latest.safetensors"], "latest.safetensors is missing"),
        (["latest.safetensors", "best.safetensors"], "latest.safetensors is missing"),
        (["latest.safetensors", "metrics.jsonl"], "latest.safetensors is missing"),
        (["best.safetensors"], "best.safetensors is missing"),
    ],
)
def test_a_run_that_lost_a_checkpoint_does_not_train(deleted, message, run, fewstep_cli):
    for name in deleted:
        (run / name).unlink()
    before = contents(run)
    status, _, err = fewstep_cli("train", "--out", run)
    assert (status, message in err, contents(run)) == (1, True, before)
    trainer = fewstep.Trainer(fewstep.load_learner(FIXTURES / "run-v1"), fewstep.data.SinusoidTasks("train"))
    with pytest.raises(fewstep.FewstepError, match=message):
        trainer.fit(30, out=run)
    assert contents(run).items() >= before.items()


def test_other_weights_stand_in_for_the_best_only_when_asked(run, fewstep_cli, as_json):
    latest = as_json("evaluate", run, "--checkpoint", "latest")
    zero_second_half(run / "best.safetensors")
    assert "best.safetensors is damaged" in fewstep_cli("evaluate", run)[2]
    (run / "best.safetensors").unlink()
    assert "best.safetensors is missing" in fewstep_cli("evaluate", run)[2]
    with pytest.raises(fewstep.FewstepError, match=r"best\.safetensors is missing"):
        fewstep.load_learner(run)
    assert as_json("evaluate", run, "--checkpoint", "latest") == latest
    shutil.copy(run / "latest.safetensors", run / "best.safetensors")  # as the message advises
    assert as_json("evaluate", run) == latest
    assert resumable(run).state["iteration"] == 20


def test_the_best_alone_is_enough_to_evaluate_but_not_to_resume(run, fewstep_cli, as_json):
    whole = as_json("evaluate", run)
    (run / "latest.safetensors").unlink()
    assert as_json("evaluate", run) == whole
    shutil.copy(run / "best.safetensors", run / "latest.safetensors")
    assert "holds weights alone" in fewstep_cli("train", "--out", run)[2]


def test_results_of_an_unfinished_run_say_so(run, fewstep_cli, as_json, caplog):
    (run / "metrics.jsonl").write_text("")  # a kill can leave it behind the checkpoint
    assert "caveat" not in as_json("evaluate", run)
    shutil.copy(FIXTURES / "run-v1" / "metrics.jsonl", run)
    config = run / "config.json"
    config.write_text(config.read_text().replace('"iterations": 20', '"iterations": 50'))
    said = "is unfinished: it has made 20 of its 50 iterations"
    assert said in as_json("evaluate", run)["caveat"]
    assert said in fewstep_cli("evaluate", run)[1]
    fewstep.load_learner(run)
    assert said in caplog.text
    page, first = run.with_name("both.html"), shutil.copytree(FIXTURES / "run-v1", run.with_name("first"))
    assert said in as_json("diagnose", first, run, "--out", page)["caveat"]
    assert said in page.read_text(encoding="utf-8")
