import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import NAMES, ROOT, TINY, contents, needs_compiler, pictures, write_classes
from torch.testing import assert_close

import fewstep
from fewstep.cli import catalogue
from fewstep.experiments.build import build_learner
from fewstep.experiments.data import load_data
from fewstep.experiments.recipes import RECIPES
from fewstep.experiments.resolve import resolve
from fewstep.inputs.kind import Layout
from fewstep.training import checkpoints


@pytest.mark.parametrize("method", ["maml", "gap", "approx-gap"])
def test_train_and_evaluate_sinusoid(method, fewstep_cli, tmp_path):
    status, out, err = fewstep_cli("train", "--method", method, "--out", tmp_path / "run", *TINY)
    assert (status, "validation mse" in err) == (0, True)
    learned = [] if method == "maml" else ["The learned M"]
    assert list(pictures(tmp_path / "run")) == [
        "Learning curves",
        "Error against adaptation steps",
        *learned,
        "Fitted sinusoids",
    ]
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    before = contents(moved)
    assert fewstep_cli("evaluate", moved)[1] == out.partition("report: ")[0]
    record = json.loads(fewstep_cli("evaluate", moved, "--json", "--episodes", 5, "--steps", 0, "--shots", 3)[1])
    tasks = fewstep.data.SinusoidTasks("test", shots=3, queries=100)
    expected = fewstep.evaluate(fewstep.load_learner(moved), tasks, episodes=5, steps=0)
    assert record.items() >= vars(expected).items()
    assert contents(moved) == before


def test_train_and_evaluate_class_folders(fewstep_cli, tmp_path):
    data, run = write_classes(tmp_path / "<b>data", NAMES), tmp_path / "run"
    arguments = ["train", "--out", run, "--image-size", 16, "--width", 8, "--method", "gap", *TINY]
    status, _, err = fewstep_cli(*arguments, "--data", data)
    assert (status, "recipe images" in err) == (0, True)
    assert all(f"body.{block}.conv.weight" in pictures(run)["The learned M"] for block in range(4))
    assert "An example episode" in pictures(run)
    assert "<b>" not in (run / "report.html").read_text(encoding="utf-8")
    result = fewstep_cli("evaluate", run, "--json")[1]
    assert json.loads(result)["metric"] == "accuracy"

    moved = data.rename(tmp_path / "moved")
    assert "--data" in fewstep_cli("evaluate", run)[2]
    assert fewstep_cli("evaluate", run, "--json", "--data", moved)[1] == result
    assert fewstep_cli(*arguments, "--data", moved, "--iterations", 5)[0] == 0

    # More classes would deal the splits differently, but the run keeps to its own.
    result = fewstep_cli("evaluate", run, "--json")[1]
    write_classes(moved, [f"new{number}" for number in range(9)], images=7)
    assert fewstep_cli("evaluate", run, "--json")[1] == result
    assert "other images" in fewstep_cli(*arguments, "--data", moved, "--iterations", 6)[2]
    shutil.rmtree(moved / json.loads((run / "split.json").read_text())["test"].popitem()[0])
    assert "using 12 of its classes" in fewstep_cli("evaluate", run)[2]  # new0 holds copies of a seen class
    for folder in list(moved.iterdir()):
        folder.rename(folder.with_name(f"renamed {folder.name}"))
    assert "using 12 of its classes" in fewstep_cli("evaluate", run)[2]


@pytest.mark.parametrize("recipe", ["sinusoid", "images"])
def test_held_out_tasks_do_not_depend_on_the_seed(recipe, tmp_path):
    flags = {"data": str(write_classes(tmp_path, NAMES)), "backbone": "conv4"} if recipe == "images" else {}
    one, two = (load_data(resolve(recipe, flags | {"seed": seed})) for seed in (1, 2))
    for split in ("val", "test"):
        assert_close(next(iter(one.tasks(split))), next(iter(two.tasks(split))))
    assert not next(iter(one.tasks("train"))).query_x.equal(next(iter(two.tasks("train"))).query_x)


def test_only_more_iterations_may_change(fewstep_cli, tmp_path):
    arguments = ["train", "--out", tmp_path, *TINY]
    result = fewstep_cli(*arguments)[1]
    before = contents(tmp_path)
    for change in (["--seed", 1], ["--method", "maml"], ["--iterations", 3], ["--tau", 0.5]):
        status, _, err = fewstep_cli(*arguments, *change)
        assert (status, f"{change[0]} is" in err, contents(tmp_path)) == (1, True, before)
    assert fewstep_cli(*arguments)[1] == result
    assert "Resuming after iteration 4" in fewstep_cli(*arguments, "--iterations", 6)[2]
    assert checkpoints.load(tmp_path / "latest.safetensors").state["iteration"] == 6


def test_a_folder_that_is_not_a_run_is_left_alone(fewstep_cli, tmp_path):
    for name in ("thesis.tex", "config.json"):
        (tmp_path / name).write_text("{}")
        before = contents(tmp_path)
        assert "is not a run" in fewstep_cli("train", "--out", tmp_path, *TINY)[2]
        assert contents(tmp_path) == before


def test_divergence_keeps_a_run_that_opens(fewstep_cli, tmp_path):
    status, _, err = fewstep_cli("train", "--out", tmp_path, *TINY, "--lr", 100)
    assert (status, "diverged at iteration 2" in err, "last good checkpoint" in err) == (1, True, True)
    assert json.loads(fewstep_cli("evaluate", tmp_path, "--json")[1])["mean"] < 100
    assert fewstep_cli("train", "--out", tmp_path, *TINY)[0] == 0  # it had made no progress, so the folder is free


def test_a_result_that_is_not_finite_is_a_failure(fewstep_cli, tmp_path):
    status, out, err = fewstep_cli("train", "--out", tmp_path, *TINY, "--steps", 0, "--inner-lr", 50)
    assert (status, out) == (1, "")
    assert "The validation score is not finite" in err
    assert "diverges on test tasks" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--iteratons", "5"], "Did you mean '--iterations'"),
        (["train", "--iter", "5"], "Unknown argument"),
        (["train", "omniglt"], "Did you mean 'omniglot'"),
        (["train", "--method", "gapp"], "Did you mean 'gap'"),
        (["train", "--shots", "0"], "--shots must be from 1"),
        (["train", "--shots", "ten"], "--shots: invalid int"),
        (["train", "--lr", "nan"], "--lr must be"),
        (["train", "--width", "99999999"], "--width must be"),
        (["train", "--device", "cuda:99"], "cannot be used"),
        (["train", "--backbone", "conv4"], "--backbone to mlp"),
        (["train", "--method", "svm"], "cannot do regression. These can: maml"),
        (["train", "--method", "classical-fc"], "cannot do regression"),
        (["train", "omniglot", "--method", "reptile", "--train-ways", "20"], "--train-ways cannot differ"),
        (["compare", "--methods", "maml", "protonet"], "cannot do regression"),
        (["compare", "--methods", "maml", "MAML"], "has maml twice"),
        (["compare", "--methods", "maml", "--seeds", "1", "1"], "has 1 twice"),
        (["compare", "--methods", "maml", "--fine-tuner", "svm"], "cannot do regression"),
        (["compare", "--methods", "maml", "--seeds", *map(str, range(1001))], "the limit is 1,000"),
        (["diagnose", "nowhere"], "is not a run"),
        (["train", "--adapted", "tail"], "matches no parameter"),
        (["train", "--ways", "20"], "Sinusoids take neither"),
        (["train", "images"], "--data"),
        (["train", "omniglot", "--data", "nowhere"], "does not exist"),
        (["train", "absent.toml"], "No such file"),
        (["train", "visits.csv"], "Data goes after --data"),
        (["compare", "--methods", "gapp"], "Unknown --methods 'gapp'"),
        (["compare", "--methods", "gap", "--seeds", "-1"], "--seeds must be"),
        (["evaluate", "nowhere"], "is not a run"),
        (["trian"], "invalid choice"),
        ([], "COMMAND"),
    ],
)
def test_mistakes_are_explained_before_anything_is_written(arguments, message, fewstep_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = fewstep_cli(*arguments)
    assert (status, out, list(tmp_path.iterdir())) == (1, "", [])
    assert message in err


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_builds_and_prints_as_a_file_that_reads_back(name, fewstep_cli, tmp_path):
    assert name in fewstep_cli("recipes")[1]
    (tmp_path / "mine.toml").write_text(fewstep_cli("recipes", name)[1])
    config = resolve(str(tmp_path / "mine.toml"), {})
    assert config == resolve(name, {})
    own = RECIPES[name].base() | RECIPES[name].for_method(config.method)
    assert config["dataset"] == own["dataset"]
    assert config.inputs.pretrained == (name in ("images", "text"))
    assert config["iterations"] == (100 if name == "images" else own["iterations"])
    if name not in ("table", "images", "text") and not config.inputs.reinforcement:  # their models follow from files
        with torch.device("meta"):
            learner = build_learner(config, Layout(64))
        assert "gap" not in config["method"] or learner.preconditioner.learned()


def test_a_recipe_file_as_people_type_it(tmp_path):
    text = '\ufeff# mine\r\nRecipe = "Omniglot"\r\n\r\nMethod = "Approx_GAP"\r\ninner-lr = 1\r\niterations = 1e3\r\n'
    (tmp_path / "mine.toml").write_bytes(f'{text}data = "here"\r\nways = 20\r\nadapted = "head"'.encode())
    expected = {"method": "approx-gap", "inner_lr": 1.0, "iterations": 1000, "data": str(tmp_path / "here")}
    assert resolve(str(tmp_path / "mine.toml"), {"ways": 60}) == resolve(
        "omniglot", expected | {"ways": 60, "adapted": ["head"]}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shot = 5", "Did you mean 'shots'"),
        ("shots = 2.5", "whole number"),
        ("shots = true", "whole number"),
        ('shots = "5"', "Leave out the quotes"),
        ("ways = 20", "Use the recipe omniglot, images or table"),
        ('flips = "no"', "true or false"),
        ("method = gap", "line 1"),
        ("shots = 1\nSHOTS = 2", "twice"),
        pytest.param("a = " + "[" * 20_000, "not TOML", id="deep"),
        pytest.param("#" * 200_000, "too large", id="large"),
    ],
)
def test_a_bad_recipe_file(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(fewstep.FewstepError, match=message):
        resolve(str(tmp_path / "mine.toml"), {})


@pytest.fixture
def saved_run(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "run-v1", tmp_path / "run")


def test_a_version_1_run_opens_and_resumes(saved_run, fewstep_cli):
    expected = json.loads((ROOT / "tests" / "fixtures" / "run-v1.json").read_text())
    expected["ci95"] *= 2.776445 / 1.96  # it was recorded with the normal quantile, and is now Student's for 5 tasks
    record = json.loads(fewstep_cli("evaluate", saved_run, "--json")[1])
    for key, value in expected.items():
        assert record[key] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value)
    settings = json.loads((saved_run / "config.json").read_text())["config"] | {"iterations": 22}
    (saved_run.parent / "same.toml").write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in settings.items()))
    assert "Resuming after iteration 20" in fewstep_cli("train", saved_run.parent / "same.toml", "--out", saved_run)[2]


def test_damaged_and_future_runs_are_explained(saved_run, fewstep_cli):
    torch.save({"weights": torch.ones(1)}, saved_run / "best.safetensors")
    assert "best.safetensors is damaged" in fewstep_cli("evaluate", saved_run)[2]
    config = saved_run / "config.json"
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert "Upgrade fewstep" in fewstep_cli("evaluate", saved_run)[2]
    config.write_text("{")
    assert "config.json is damaged" in fewstep_cli("evaluate", saved_run)[2]


@needs_compiler
def test_a_compiled_run_survives_kills_and_a_second_writer(fewstep_cli, tmp_path):
    flags = ["--steps", "1", "--width", "8", "--iterations", "6000", "--validate-every", "100", "--test-steps", "1"]
    flags += ["--validation-episodes", "2", "--test-episodes", "2"]
    assert fewstep_cli("train", *flags, "--out", tmp_path / "whole")[0] == 0
    run = tmp_path / "parts"

    def reached():
        return (
            checkpoints.load(run / "latest.safetensors").state["iteration"] if (run / "metrics.jsonl").exists() else 0
        )

    for stop, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, -15)):
        start, command = reached(), [sys.executable, "-m", "fewstep", "train", *flags, "--out", run]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while reached() < start + 100:
                assert process.poll() is None
                time.sleep(0.02)
            process.send_signal(signal.SIGSTOP)
            second = fewstep_cli("train", *flags, "--out", run)
            process.send_signal(stop), process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.communicate()[1]
        assert (process.returncode, "Another process" in second[2]) == (status, True)
    assert reached() < 6000
    assert fewstep_cli("train", *flags, "--out", run)[0] == 0
    assert json.loads((run / "config.json").read_text())["engine"] == "compiled"
    for name in ("latest.safetensors", "best.safetensors"):
        assert_close(*(checkpoints.load(folder / name).tensors for folder in (run, tmp_path / "whole")), rtol=0, atol=0)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["train", "--shots", "0"], ["compare", "--methods", "gapp"], ["x"]]
)
def test_help_and_bad_arguments_need_no_torch(arguments):
    program = "import sys; sys.modules['torch'] = None; from fewstep.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.stdout.startswith("usage:") if "--help" in arguments else done.stderr.startswith("Error:")
    assert done.returncode == ("--help" not in arguments)


def test_the_catalogue_of_flags_is_current():
    assert catalogue.current() == catalogue.RECORD, "Run: python -m fewstep.cli.catalogue"
