"""Models and runs that an earlier release saved. The files are never regenerated."""

import json
import shutil

import pytest
import saved_files
from helpers import ROOT, machines, write_classes
from torch.testing import assert_close

import fewstep

FIXTURES = ROOT / "tests" / "fixtures"
EXPECTED = json.loads((FIXTURES / "models-v1.json").read_text())
ROWS = [dict(zip(machines()[0], row, strict=True)) for row in machines(1, first=99)[1:]]
CLASSES = ["01", "NA", "猫"]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_of_version_1_predicts_as_it_did(name, tmp_path):
    model, support = fewstep.load(FIXTURES / "models-v1" / f"{name}.fewstep"), write_classes(tmp_path, CLASSES, 5)
    (each,) = model.predict(ROWS[10] if name == "table" else support / "NA" / "0.png")
    assert (each.probabilities or [each.prediction]) == pytest.approx(EXPECTED[name], abs=2e-3)
    assert model.classes == (None if name == "table" else CLASSES)


def test_runs_of_version_1_adapt_as_they_did(tmp_path):
    (row,) = fewstep.adapt(FIXTURES / "table-run-v1", ROWS[:10]).predict(ROWS[10])
    assert [row.prediction] == pytest.approx(EXPECTED["table"], abs=2e-3)
    adapted = fewstep.adapt(FIXTURES / "pretrained-run-v1", write_classes(tmp_path, CLASSES, 5), tune=False)
    saved = fewstep.load(FIXTURES / "models-v1" / "dinov2.fewstep")
    assert_close(adapted.extractor.body.state_dict(), saved.extractor.body.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", saved_files.CASES)
def test_runs_and_models_of_version_2_give_the_same_numbers_and_resume(kind, tmp_path):
    expected = json.loads((FIXTURES / "v2" / "expected.json").read_text())[kind]
    run = shutil.copytree(FIXTURES / "v2" / kind, tmp_path / "run")
    for model in (fewstep.load(FIXTURES / "v2" / f"{kind}.fewstep"), fewstep.adapt(run, saved_files.CASES[kind][1])):
        assert saved_files.answer(kind, model) == pytest.approx(expected["answer"], abs=2e-3)
    assert saved_files.train(kind, run).mean == pytest.approx(expected["mean"], rel=1e-3)
    history = saved_files.train(kind, run, iterations=6).run.history()
    assert history[-1]["iteration"] == 6
    first = json.loads((FIXTURES / "v2" / kind / "metrics.jsonl").read_text().splitlines()[0])
    assert (history[0] == first) == (kind != "gp")  # a Gaussian process is fitted anew


def test_a_text_model_of_version_2_predicts_and_grows_as_it_did():
    expected = json.loads((FIXTURES / "v2" / "expected.json").read_text())["text"]["answer"]
    assert saved_files.text_answer(fewstep.load(FIXTURES / "v2" / "text.fewstep")) == pytest.approx(expected, abs=2e-3)
