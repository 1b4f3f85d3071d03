"""Every method through train, evaluate, diagnose and compare."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import NAMES, TINY, contents, pictures, write_classes
from PIL import Image
from torch.testing import assert_close

import fewstep
from fewstep.analysis import geometry
from fewstep.cli.main import main
from fewstep.experiments import scores as scoring
from fewstep.experiments.build import build_learner
from fewstep.experiments.data import load_data
from fewstep.experiments.methods import METHODS
from fewstep.experiments.recipes import RECIPES
from fewstep.experiments.resolve import resolve
from fewstep.heads.choices import FINE_TUNERS
from fewstep.inputs.kind import Layout

SMALL = ["--image-size", 16, "--width", 4, "--test-steps", 2, *TINY]
HOSTILE = [f"<b>$\\{name}$" for name in NAMES]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"), HOSTILE)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def run(method):
        if not (folder / method).exists():
            assert (
                main(list(map(str, ["train", "--data", data, "--method", method, "--out", folder / method, *SMALL])))
                == 0
            )
        return folder / method

    return run


@pytest.mark.parametrize("method", list(METHODS)[3:])
def test_a_run_of_each_method_reopens(method, trained, data, as_json, tmp_path):
    run = trained(method)
    learner = fewstep.load_learner(run)
    tasks = load_data(resolve("images", json.loads((run / "config.json").read_text())["config"])).tasks("test")
    right = [
        learner.adapt(*t[:2], steps=2)(t.query_x).argmax(1) == t.query_y for _, t in zip(range(3), tasks, strict=False)
    ]
    assert as_json("evaluate", run)["mean"] == pytest.approx(torch.cat(right).double().mean())
    expected = fewstep.evaluate(learner, tasks, episodes=3, fine_tuner=FINE_TUNERS["svm"]())
    assert as_json("evaluate", run, "--fine-tuner", "SVM").items() >= vars(expected).items()
    assert "An example episode" in pictures(run)
    page = (run / "report.html").read_text(encoding="utf-8")
    shown = ("<dt>svm_c<" in page, "<dt>tau<" in page, "<dt>lr<" in page)
    assert shown == (method == "svm", method.startswith("gap"), True)
    if METHODS[method].family == "maml":
        assert_ships(run, learner, data, tmp_path)


def assert_ships(run, learner, data, folder):
    """Five classes give the learner's own predictions, and three work too."""
    for count in (5, 3):
        files = [file for name in sorted(HOSTILE)[:count] for file in sorted((data / name).iterdir())[:1]]
        labels = [file.parent.name for file in files]
        fewstep.adapt(run, files, labels).save(folder / f"{count}.fewstep")
        model = fewstep.load(folder / f"{count}.fewstep")
        x = torch.stack([torch.tensor(np.array(Image.open(file))).permute(2, 0, 1) / 255 for file in files])
        assert model(x).shape == (count, count)
        if count == 5:
            expected = learner.adapt(x, torch.arange(5), steps=2)(x)
            assert_close(model(x), expected.softmax(1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "recipe", [name for name, recipe in RECIPES.items() if not resolve(name, {}).inputs.reinforcement]
)
def test_every_recipe_has_defaults_for_every_method_that_suits_it(recipe):
    for name, method in METHODS.items():
        if resolve(recipe, {}).inputs.varying and not method.any_ways:
            continue
        if method.regresses or resolve(recipe, {})["dataset"] != "sinusoid":
            config = resolve(recipe, {"method": name})
            assert method.family == "maml" or method.has_prior or name in RECIPES[recipe].methods
            assert (config["coefficient"] > 0) == name.endswith(("-fc", "-hv", "-wc"))
            every = recipe in ("sinusoid", "cifar-fs", "meta-dataset-paper-all")
            if (every or method.family != "maml") and not config.inputs.pretrained:
                with torch.device("meta"):
                    build_learner(config, Layout(64))


def test_reptile_wc_with_no_coefficient_is_reptile(fewstep_cli, tmp_path):
    runs = {"plain": ["reptile"], "zero": ["reptile-wc", "--coefficient", 0], "some": ["reptile-wc"]}
    for name, method in runs.items():
        assert fewstep_cli("train", "--out", tmp_path / name, *TINY, "--method", *method)[0] == 0
    plain, zero, some = (fewstep.load_learner(tmp_path / name).state_dict() for name in runs)
    assert_close(zero, plain, rtol=0, atol=0)
    assert not some["model.head.weight"].equal(plain["model.head.weight"])


@pytest.mark.parametrize("method", ["protonet", "classical-fc", "reptile"])
def test_a_class_with_one_image_is_named_before_training(method, fewstep_cli, tmp_path):
    data = write_classes(write_classes(tmp_path / "data", NAMES), ["lonely"], images=1, size=20)
    status, _, err = fewstep_cli("train", "--data", data, "--method", method, "--out", tmp_path / "run", *SMALL)
    assert (status, "'lonely' has 1 image" in err, (tmp_path / "run").exists()) == (1, True, False)


def test_diagnose(trained, data, as_json, fewstep_cli, tmp_path):
    run = shutil.copytree(trained("classical-fc"), tmp_path / "run")
    record = as_json("diagnose", run)
    assert record["mean"] == as_json("evaluate", run)["mean"]
    for name, score in record["fine_tuners"].items():
        assert score["mean"] == as_json("evaluate", run, "--fine-tuner", name)["mean"]

    images, model = fewstep.data.ImageSet.read(data, size=16), fewstep.load_learner(run).model.eval()
    task = next(iter(images.tasks("test", shots=7, queries=1)))  # every held-out image
    features = model.body(torch.cat(task[::2])).flatten(1)
    assert record["r_fc_formula"] == pytest.approx(
        fewstep.measures.r_fc(features, torch.cat(task[1::2])).item(), rel=1e-3
    )
    assert record["r_hv"] == pytest.approx(geometry.clustering(features, torch.cat(task[1::2])).r_hv, rel=0.1)
    assert (record["classes"], record["examples"], record["pairs"], record["travel"]) == (5, 40, 10, 0)
    assert record["bound"] <= record["one_shot_accuracy"]

    assert {"Learning curves", "The features in two dimensions", "Fine-tuners"} <= pictures(run).keys()
    assert "<b>" not in (run / "report.html").read_text(encoding="utf-8")
    assert f"{record['r_hv']:.3f}" in fewstep_cli("diagnose", run)[1]


def test_a_diagnosis_on_other_data_leaves_the_runs_report(trained, fewstep_cli, tmp_path):
    run = shutil.copytree(trained("ridge"), tmp_path / "run")
    before, other = (run / "report.html").read_bytes(), write_classes(tmp_path / "other", "vwxyz", size=20)
    for image in other.glob("*/*"):  # or they would be the run's own patterns
        Image.open(image).rotate(90).save(image)
    status, out, err = fewstep_cli("diagnose", run, "--data", other)
    assert (status, f"test tasks from {other}" in out) == (0, True), err
    assert out.endswith(f"report: {run / 'diagnosis.html'}\n")
    assert (run / "report.html").read_bytes() == before


def test_diagnose_two_runs(trained, as_json, fewstep_cli, tmp_path):
    reptile, ridge = trained("reptile"), trained("ridge")
    before = (reptile / "report.html").read_bytes()
    both = as_json("diagnose", reptile, ridge, "--out", tmp_path / "report.html")
    assert [(run["method"], run["travel"] > 0) for run in both["runs"]] == [("reptile", True), ("ridge", False)]
    assert 0 < both["cka"] < 1
    assert "How far the weights travel" in pictures(tmp_path)
    assert "<th>reptile (reptile)</th><th>ridge (ridge)</th>" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (reptile / "report.html").read_bytes() == before
    assert as_json("diagnose", ridge, ridge, "--out", tmp_path / "report.html")["cka"] == pytest.approx(1)
    assert "ends in .html" in fewstep_cli("diagnose", ridge, "--out", ridge / "config.json")[2]


def test_diagnose_regression(as_json, fewstep_cli, trained, tmp_path):
    fewstep_cli("train", "--method", "maml", "--out", tmp_path, *TINY)
    record, learner = as_json("diagnose", tmp_path), fewstep.load_learner(tmp_path)
    assert (record["r_fc"], list(record["fine_tuners"])) == (None, ["ridge", "steps"])
    tasks = zip(range(3), fewstep.data.SinusoidTasks("test", queries=100), strict=False)
    flat = torch.nn.utils.parameters_to_vector
    ends = [flat(learner.adapt(*task[:2], steps=10).model.parameters()) for _, task in tasks]
    assert record["travel"] == pytest.approx((torch.stack(ends) - flat(learner.parameters())).norm(dim=1).mean().item())
    assert "cannot do regression" in fewstep_cli("evaluate", tmp_path, "--fine-tuner", "svm")[2]
    assert "Give two that agree" in fewstep_cli("diagnose", tmp_path, trained("ridge"))[2]


def test_compare_resumes_and_agrees_with_evaluate(as_json, fewstep_cli, tmp_path, monkeypatch):
    command = ["compare", "--methods", "ridge", "maml", "--out", tmp_path, *TINY]
    assert "One seed" in fewstep_cli(*command, "--seeds", 4)[1]
    first = contents(tmp_path / "ridge-seed4")
    record = as_json(*command, "--seeds", 4, 5)
    assert contents(tmp_path / "ridge-seed4") == first
    assert record == json.loads((tmp_path / "comparison.json").read_text())

    means = [[as_json("evaluate", tmp_path / f"{m}-seed{s}")["mean"] for s in (4, 5)] for m in ("ridge", "maml")]
    assert np.allclose([method["by_seed"] for method in record["methods"]], means)
    assert record["differences"][0]["mean"] == pytest.approx(np.subtract(*means).mean())
    assert all(method["training_seconds"] > 0 for method in record["methods"])
    assert list(pictures(tmp_path)) == ["Methods", "Paired differences", "Validation against training time"]
    assert "<td>inner_lr</td><td></td><td>0.01</td>" in (tmp_path / "report.html").read_text(encoding="utf-8")

    tuned = as_json(*command, "--seeds", 4, "--fine-tuner", "ridge")["methods"][1]["mean"]
    assert tuned == as_json("evaluate", tmp_path / "maml-seed4", "--fine-tuner", "ridge")["mean"] != means[1][0]
    (tmp_path / "maml-seed5" / "scores.json").write_text("[")
    assert as_json(*command, "--seeds", 4, 5) == record
    monkeypatch.delattr(scoring, "score_share")  # so nothing can be measured again
    assert as_json(*command, "--seeds", 4, 5) == record
    assert "--shots is 10 there" in fewstep_cli(*command, "--seeds", 6, 4, "--shots", 3)[2]
    assert not (tmp_path / "ridge-seed6").exists()


def test_compare_leaves_other_folders_alone(fewstep_cli, trained, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    for folder, message in ((tmp_path, "is not a comparison"), (trained("ridge"), "is a run")):
        before = contents(folder)
        assert message in fewstep_cli("compare", "--methods", "ridge", "--out", folder, *TINY)[2]
        assert contents(folder) == before


def test_a_printed_recipe_leaves_another_method_its_defaults(fewstep_cli, tmp_path, caplog):
    file = tmp_path / "mine.toml"
    for recipe, printed_for in (("omniglot", "gap"), ("mini-imagenet-paper-1shot", "svm")):
        text = fewstep_cli("recipes", recipe, "--method", printed_for)[1].replace("\nseed = 0", "\nseed = 7")
        file.write_text(text)
        for method in METHODS:
            assert resolve(str(file), {"method": method}) == resolve(recipe, {"method": method, "seed": 7})
    file.write_text(fewstep_cli("recipes", "omniglot")[1].replace('"gap"', '"reptile"'))
    assert "fewstep recipes omniglot --method reptile" in fewstep_cli("recipes", file)[2]


def test_defaults_grow_with_the_test_tasks():
    def resolved(method, **flags):
        config = resolve("omniglot", {"method": method, **flags})
        return config["train_ways"], config["train_shots"], config["inner_batch"]

    assert resolved("protonet", ways=60) == (60, 0, 10)
    assert resolved("protonet", ways=60, train_ways=7) == (7, 0, 10)
    assert resolved("reptile", ways=20, shots=12) == (0, 12, 20)
    assert resolved("classical", ways=200, shots=5) == resolved("classical")


def test_flags_without_effect_are_named(fewstep_cli, tmp_path):
    flags = ["--coefficient", 0, "--momentum", 0.9, "--svm-c", 1, "--ridge-penalty", 2, *TINY]
    err = fewstep_cli("train", "--method", "ridge", "--out", tmp_path / "a", *flags)[2]
    assert "No effect with ridge: --coefficient, --momentum, --svm-c." in err
    err = fewstep_cli("compare", "--methods", "ridge", "reptile-wc", "--seeds", 0, "--out", tmp_path / "b", *flags)[2]
    assert "reptile-wc: --svm-c." in err
    assert "reptile-wc trains without its regulariser" in err


def test_the_report_stays_that_of_the_runs_own_test(fewstep_cli, tmp_path):
    def summary():
        return (tmp_path / "report.html").read_text(encoding="utf-8").partition("<h2>")[0]

    command = ["train", "--method", "ridge", "--out", tmp_path, *TINY]
    fewstep_cli(*command)
    before = summary()
    assert "2-shot test tasks" in fewstep_cli("diagnose", tmp_path, "--shots", 2)[1]
    assert summary() == before
    assert "6 new sinusoids" in fewstep_cli(*command, "--test-episodes", 6)[1]
    assert "over 6 held-out tasks" in summary()


def test_compare_goes_on_past_a_run_that_diverges(as_json, tmp_path):
    record = as_json("compare", "--methods", "maml", "ridge", "--seeds", 0, "--inner-lr", 1e6, "--out", tmp_path, *TINY)
    assert [method["mean"] is None for method in record["methods"]] == [True, False]
    assert (record["differences"][0]["better"], record["differences"][0]["within_noise"]) == (None, False)
