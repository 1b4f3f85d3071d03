"""The papers' recipes, what they cost, and GAP's analyses."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, m_for, pictures
from torch import nn

import fewstep
from fewstep.analysis.preconditioning import Cost, preconditioning, row_cosines
from fewstep.experiments import costs
from fewstep.experiments.build import build_learner, build_schedule
from fewstep.experiments.data import load_data
from fewstep.experiments.resolve import resolve
from fewstep.inputs.kind import Layout


@pytest.mark.parametrize(
    ("method", "rates"),
    [
        ("svm", {0: 0.1, 19_999: 0.1, 20_000: 0.006, 40_000: 0.0012, 50_000: 0.00024, 59_999: 0.00024}),
        ("classical-hv", {600 * epoch: rate for epoch, rate in {99: 0.01, 100: 1e-3, 150: 1e-4, 250: 1e-6}.items()}),
    ],
)
def test_the_clustering_papers_rates(method, rates):
    config = resolve("mini-imagenet-paper-resnet12", {"method": method})
    assert {
        done: config["lr"] * build_schedule(config.optimizer, config["iterations"])(done) for done in rates
    } == pytest.approx(rates)


@pytest.mark.parametrize(("method", "rate"), [("gap-zero-maml", 1e-5), ("gap-proto-maml", 1e-4)])
def test_meta_dataset_as_published_leaves_batch_norm_alone(method, rate):
    config = resolve("meta-dataset-paper-imagenet", {"method": method})
    with torch.device("meta"):
        learner = build_learner(config, Layout())
    convolutions = [f"{name}.weight" for name, layer in learner.model.named_modules() if isinstance(layer, nn.Conv2d)]
    assert learner._adapted == convolutions == list(learner.preconditioner.learned())
    assert (config["lr"], config["preconditioner_lr"], learner.first_order) == (rate, rate, True)


def test_an_estimate_counts_iterations_validations_and_the_test(monkeypatch):
    monkeypatch.setattr(costs, "_cost", lambda *_: Cost(0.5, 0.25, None))
    data = load_data(resolve("sinusoid-paper-5shot", {}))
    assert costs.estimated_seconds(data) == 70_000 * 0.5 + (14 * 200 + 600) * 0.25
    assert costs.estimated_seconds(data, done=69_000) == 1000 * 0.5 + (200 + 600) * 0.25


def test_a_papers_recipe_prints_its_estimate_first_and_trains_as_without(fewstep_cli, monkeypatch, tmp_path):
    monkeypatch.setattr(costs, "_LEAST_SECONDS", 0)
    flags = [*TINY, "--method", "mt-net", "--steps", 1, "--test-steps", 1]
    status, out, _ = fewstep_cli("train", "sinusoid-paper-5shot", *flags, "--estimate", "--out", tmp_path / "a")
    assert (status, out.startswith("Estimated time: "), (tmp_path / "a").exists()) == (0, True, False)
    _, out, err = fewstep_cli("train", "sinusoid-paper-5shot", *flags, "--out", tmp_path / "a")
    assert re.search(r"Estimated time: [\d.]+ seconds.*validation mse", err, re.DOTALL)
    (tmp_path / "same.toml").write_text(fewstep_cli("recipes", "sinusoid-paper-5shot")[1].partition("\n")[2])
    _, same, err = fewstep_cli("train", tmp_path / "same.toml", *flags, "--out", tmp_path / "b")
    assert (same.splitlines()[0], "Estimated" in err) == (out.splitlines()[0], False)


def test_row_cosines():
    generator = torch.Generator().manual_seed(0)
    rows = torch.tensor([[1.0, 0, 0], [-2, 2, 0], [0, 0, 0], [0, 0, 5]])
    assert row_cosines(rows.double(), generator)[3] == pytest.approx(math.sqrt(0.5) / 3)
    found = row_cosines(torch.randn(200, 1000).double(), generator)
    assert (found[2], found[1000]) == pytest.approx((2 / math.pi, math.sqrt(2 / math.pi / 1000)), rel=0.03)


def test_how_p_varies_in_a_worked_example():
    """Each task's gradient points along its target. M = diag(3, 7), and a gradient of rank one never meets the 7."""
    model = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(model.weight)
    learner = fewstep.MAML(model, F.mse_loss, 2, 0.1, preconditioner=fewstep.GAP(), preconditioned="weight")
    learner.preconditioner.learned()["weight"]["m"].data = m_for([3.0, 7.0])
    tasks = [fewstep.Episode(torch.ones(1, 2), y[None], torch.ones(1, 2), y[None]) for y in torch.eye(2)]
    found = preconditioning(learner, None, tasks, steps=2)
    layer = found.layers["weight"]  # P is diag(3, 1), then diag(1, 3)
    assert (layer.from_identity, layer.across_tasks, *layer.across_steps) == pytest.approx((2**0.5, 2, 0, 0), abs=1e-5)
    assert (found.parameters, found.model_parameters, found.parameters_by_mode) == (2, 4, {1: 2, 2: 2})


def test_without_the_preconditioner(fewstep_cli, as_json, tmp_path):
    run, flags = tmp_path / "run", ["--preconditioner-lr", 0.3, "--test-steps", 2]
    assert fewstep_cli("train", "--out", run, *TINY, *flags)[0] == 0
    plain = fewstep.MAML(fewstep.load_learner(run).model, F.mse_loss)
    tasks = fewstep.data.SinusoidTasks("test", queries=100)
    expected = fewstep.evaluate(plain, tasks, episodes=3, steps=2).mean
    record = as_json("diagnose", run, "--cost")
    assert as_json("evaluate", run, "--without-preconditioner")["mean"] == expected != record["mean"]
    assert (record["preconditioner"]["without"]["mean"], record["preconditioner"]["parameters"]) == (expected, 40)
    assert list(record["costs"]) == ["maml", "gap", "approx-gap"]
    assert all(cost["iteration_seconds"] > 0 for cost in record["costs"].values())
    assert "The preconditioner of run (gap)" in pictures(run)
    status, _, err = fewstep_cli("evaluate", run, "--without-preconditioner", "--fine-tuner", "ridge")
    assert (status, "ridge has no preconditioner" in err) == (1, True)
