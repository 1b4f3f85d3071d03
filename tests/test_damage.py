"""Saved files that were changed, cut or deleted."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from helpers import ROOT
from torch.testing import assert_close

import fewstep
from fewstep.training import checkpoints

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
