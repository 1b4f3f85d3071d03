"""Policies through the commands and the Python interface: learning, resuming, failing, sharing and shipping."""

import json
import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
import worlds
from helpers import ROOT, pictures
from test_distributed import run_pair
from torch.testing import assert_close
from worlds import small_learner, small_tasks

import fewstep
from fewstep import rl
from fewstep.experiments.methods import METHODS
from fewstep.experiments.recipes.policies import POLICY_RECIPES
from fewstep.experiments.reinforcement.procedure import build_policy_trainer
from fewstep.experiments.resolve import resolve
from fewstep.training import checkpoints, loop

TINY = ["--iterations", 4, "--validate-every", 2, "--validation-episodes", 2, "--test-episodes", 3, "--width", 8]
TINY += ["--batch-size", 3, "--rollouts", 4, "--horizon", 6]
FAULTY = ["--env", "worlds:Faulty", *TINY]
CART = f"{ROOT / 'examples' / 'crossed_cart_pole.py'}:CrossedCartPole"
FIXTURES = ROOT / "tests" / "fixtures"
COMMON = ["Return against iterations", "Return against adaptation steps"]


def weights(run):
    return fewstep.load_learner(run, checkpoint="latest").state_dict()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    from fewstep.cli.main import main

    folder = tmp_path_factory.mktemp("policy") / "run"
    assert main(["train", "navigation", *map(str, TINY), "--out", str(folder)]) == 0
    return folder


def test_one_step_learns_to_approach_new_goals():
    tasks = rl.Tasks("navigation", rollouts=10, horizon=20)
    network = tasks.network(width=32)
    learner = fewstep.MAML(network, network.loss, 1, 0.1, preconditioner=fewstep.GAP())
    untrained = rl.evaluate(learner, tasks, episodes=30).mean
    rl.Trainer(learner, tasks, 10, curvature_tasks=3, max_kl=0.03).fit(25, validation_episodes=2)
    before, after = (rl.evaluate(learner, tasks, episodes=30, steps=steps).mean for steps in (0, 1))
    assert after > 2 / 3 * max(before, untrained)


def test_the_example_learns_which_way_its_motor_is_wired(fewstep_cli, as_json, tmp_path):
    short = ["--iterations", 25, "--inner-lr", 0.5, "--validate-every", 25, "--validation-episodes", 2]
    status, _, err = fewstep_cli("train", "--env", CART, *short, "--test-episodes", 4, "--out", tmp_path)
    assert status == 0, err
    before, after = as_json("evaluate", tmp_path, "--env", CART, "--episodes", 10)["by_steps"]
    assert after["mean"] > 2 * before["mean"]
    assert list(pictures(tmp_path)) == [*COMMON, "Each task before and after adapting", "The learned M"]


def test_the_manual_shows_the_example_and_its_python_runs(tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "rl.md").read_text(encoding="utf-8")
    example = (ROOT / "examples" / "crossed_cart_pole.py").read_text(encoding="utf-8")
    assert example[example.index("class ") :] in manual
    fit, names = rl.Trainer.fit, {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rl.Trainer, "fit", lambda self, _, **options: fit(self, 1, **options, validation_episodes=2))
    monkeypatch.setattr(rl, "evaluate", lambda *given, evaluate=rl.evaluate, **_: evaluate(*given, episodes=2))
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert names["environment"].action_space.contains(names["action"])


@pytest.mark.parametrize(
    ("recipe", "method", "steps", "shown"),
    [
        ("navigation", "modgrad", 2, ["Paths before and after adapting"]),
        ("cheetah-direction", "cavia", 3, ["Velocity during an episode"]),
        (
            "cheetah-velocity",
            "approx-gap",
            1,
            ["Velocity during an episode", "Velocity against its target", "The learned M"],
        ),
    ],
)
def test_train_and_evaluate(recipe, method, steps, shown, fewstep_cli, as_json, tmp_path):
    status, out, err = fewstep_cli("train", recipe, "--method", method, "--steps", steps, *TINY, "--out", tmp_path)
    assert (status, "validation return" in err, "No effect" in err) == (0, True, False)
    assert list(pictures(tmp_path)) == [*COMMON, *shown]
    found = as_json("evaluate", tmp_path)
    assert (found["metric"], found["episodes"], found["steps"], found["normalization"]) == ("return", 3, steps, "none")
    assert f"test return {found['mean']:.4g} " in out
    assert as_json("evaluate", tmp_path, "--steps", 0)["mean"] == found["by_steps"][0]["mean"] != found["mean"]
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    best = max(rows[1::2], key=lambda row: row["validation"]["mean"])
    assert found["iteration"] == best["iteration"] and all(0 < row["kl"] <= 0.01 for row in rows)
    assert as_json("evaluate", tmp_path, "--split", "val", "--episodes", 2)["mean"] == best["validation"]["mean"]


def test_a_wide_interval_is_printed_in_plain_digits():
    score = fewstep.Score(metric="return", mean=-320.71, ci95=128.0, episodes=4, normalization="none")
    assert str(score) == "return -320.7 ± 130"


def test_the_command_and_python_score_alike(run, as_json):
    score = rl.evaluate(fewstep.load_learner(run), rl.Tasks("navigation", rollouts=7, horizon=6), episodes=9, steps=2)
    found = as_json("evaluate", run, "--steps", 2, "--episodes", 9, "--rollouts", 7)
    assert (found["mean"], found["ci95"], found["episodes"]) == (score.mean, score.ci95, 9)
    assert as_json("evaluate", run, "--without-preconditioner")["mean"] != as_json("evaluate", run)["mean"]


@pytest.mark.parametrize("recipe", POLICY_RECIPES)
def test_each_recipe_builds_each_method(recipe):
    acts_on = {"maml": [], "cavia": ["body.0.bias"]}
    for method in (name for name, entry in METHODS.items() if entry.trains_policies):
        config = resolve(recipe, {"method": method})
        settings = build_policy_trainer(config, small_tasks())._settings
        assert settings["preconditioned"] == acts_on.get(method, ["body.2.weight"])
        assert config["inner_loss"] == ("log" if recipe.endswith("paper") else "ratio")
        assert settings["loss"] == ("loss" if recipe.endswith("paper") else "ratio_loss")
        if recipe.endswith("paper"):
            assert (config["iterations"], config["batch_size"], config["rollouts"], config["width"]) == (
                500,
                40,
                20,
                100,
            )


def test_compare(as_json, tmp_path):
    found = as_json("compare", "navigation", "--methods", "maml", "cavia", "--seeds", 0, 1, *TINY, "--out", tmp_path)
    alone = as_json("evaluate", tmp_path / "cavia-seed1", "--steps", 3)
    maml, cavia = found["methods"]
    assert (found["metric"], cavia["by_seed"][1]) == ("return", pytest.approx(alone["by_steps"][1]["mean"]))
    assert [each["steps"] for each in cavia["by_steps"]] == [0, 1, 2, 3]
    assert cavia["by_steps"][1]["mean"] == pytest.approx(cavia["mean"])
    assert found["differences"][0]["mean"] == pytest.approx(maml["mean"] - cavia["mean"])
    assert "Return against adaptation steps" in pictures(tmp_path)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", r"failed in step, on the task \{'door': \d\}: RuntimeError: the motor burned out \(worlds.py, line"),
        ("reward", "a reward with NaN at time step 1"),
        ("infinite", "a reward with infinity"),
        ("observation", "an observation with NaN at time step 1"),
        ("old", r"step must return \(observation, reward, terminated, truncated, info\)"),
    ],
)
def test_a_failing_environment_stops_the_run_and_its_checkpoint_survives(
    fault, cause, fewstep_cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(worlds.Faulty, "drawn", 0)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setenv("WORLD_FAULT", f"{fault} 14")  # 3 to probe it, three batches of 3, and a validation of 2
    status, _, err = fewstep_cli("train", *FAULTY, "--out", tmp_path)
    assert status == 1 and re.search(cause, err) and "checkpoint, from iteration 3" in err and "Traceback" not in err
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())
    monkeypatch.delenv("WORLD_FAULT")
    assert "has made 3 of its 4 iterations" in fewstep_cli("evaluate", tmp_path, *FAULTY[:2])[1]


def test_a_killed_run_resumes_to_the_same_weights(fewstep_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests")
    with monkeypatch.context() as faulty:
        faulty.setenv("WORLD_FAULT", "kill 14")
        command = [sys.executable, "-m", "fewstep", "train", *map(str, FAULTY), "--out", tmp_path / "killed"]
        assert subprocess.run(command, capture_output=True).returncode == -9
    moved = ["--env", f"{worlds.__file__}:Faulty"]
    assert "Resuming after iteration 2" in fewstep_cli("train", *FAULTY, *moved, "--out", tmp_path / "killed")[2]
    assert fewstep_cli("train", *FAULTY, "--out", tmp_path / "whole")[0] == 0
    assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), rtol=0, atol=0)
    status, _, err = fewstep_cli("train", *FAULTY, "--env", CART, "--out", tmp_path / "killed")
    assert status == 1 and "was trained on Faulty, with 7 observation(s)" in err


def test_divergence_is_named_and_changes_nothing():
    tasks = small_tasks()
    learner = small_learner(tasks, "maml")
    learner.lr, before = 1e200, [weight.clone() for weight in learner.parameters()]
    with pytest.raises(
        fewstep.DivergenceError, match=r"iteration 1: after 1 adaptation step.*Lower the inner learning rate"
    ):
        rl.Trainer(learner, tasks, 2).step()
    assert_close(list(learner.parameters()), before, rtol=0, atol=0)
    assert np.isnan(rl.evaluate(learner, tasks, episodes=2).mean)
    assert np.isfinite(rl.evaluate(learner, tasks, episodes=2, steps=0).mean)


def test_a_checkpoint_resumes_only_under_its_own_settings(tmp_path):
    worlds.trained(small_tasks(), out=tmp_path)
    with pytest.raises(fewstep.FewstepError, match="reward = 'squared', not 'distance'"):
        worlds.trained(rl.Tasks("navigation", rollouts=4, horizon=6, reward="distance"), out=tmp_path)


def test_a_checkpoint_keeps_the_papers_loss_unless_the_other_is_named(tmp_path):
    def fit(loss, iterations, folder):
        learner = small_learner(tasks := small_tasks(), loss=loss)
        rl.Trainer(learner, tasks, 2, engine="plain").fit(iterations, validation_episodes=2, out=tmp_path / folder)
        return learner.state_dict()

    fit("log_loss", 1, "old")
    assert_close(fit("loss", 2, "old"), fit("log_loss", 2, "whole"), rtol=0, atol=0)
    assert_close(fit("loss", 2, "default"), fit("ratio_loss", 2, "ratio"), rtol=0, atol=0)
    with pytest.raises(fewstep.FewstepError, match="'ratio_loss'"):
        fit("ratio_loss", 3, "old")


def test_the_same_command_resumes_a_run_under_its_own_inner_loss(fewstep_cli, tmp_path):
    command = ["train", "--env", "worlds:doors", *TINY, "--out", tmp_path]
    assert fewstep_cli(*command, "--inner-loss", "log")[0] == 0
    assert fewstep_cli(*command, "--inner-loss", "ratio")[0] == 1
    assert fewstep_cli(*command, "--iterations", 5)[0] == 0
    assert fewstep.load_learner(tmp_path).loss.__name__ == "log_loss"


def test_another_environment_of_the_same_name_is_refused(fewstep_cli, tmp_path):
    source = "import gymnasium, worlds\ndef make(): return gymnasium.wrappers.TransformReward(worlds.doors(), {})"
    for name, reward in (("first", "float"), ("second", "lambda r: r - 1")):
        (tmp_path / f"{name}.py").write_text(source.format(reward))
    first, second, run = (
        ["--env", f"{tmp_path}/first.py:make"],
        ["--env", f"{tmp_path}/second.py:make"],
        tmp_path / "run",
    )
    assert fewstep_cli("train", *first, *TINY, "--out", run)[0] == 0
    recorded, adapt = (run / "config.json").read_bytes(), ["adapt", run, '{"door": 4}', "--out", tmp_path / "policy"]
    for command in (["evaluate", run], adapt, ["train", *TINY, "--iterations", 9, "--out", run]):
        status, _, err = fewstep_cli(*command, *second)
        assert status == 1 and "gives other episodes" in err
    assert (run / "config.json").read_bytes() == recorded
    assert fewstep.adapt(run, {"door": 4}, env=worlds.doors).summary["steps"] == 1
    with pytest.raises(fewstep.FewstepError, match="gives other episodes"):
        fewstep.adapt(run, {"door": 4}, env=lambda: worlds.gymnasium.wrappers.ClipReward(worlds.doors(), 2, 3))


def test_a_checkpoint_does_not_resume_on_another_environment(tmp_path):
    worlds.trained(small_tasks("doors"), out=tmp_path)
    other = rl.Tasks(lambda: worlds.gymnasium.wrappers.ClipReward(worlds.doors(), 2, 3), rollouts=6)
    with pytest.raises(fewstep.FewstepError, match="another environment"):
        worlds.trained(other, out=tmp_path)


def test_two_runs_in_one_process_and_a_spawned_one_agree():
    kinds = [small_tasks("cheetah-direction"), small_tasks("doors")]
    here = list(map(worlds.trained, kinds))
    assert list(map(worlds.trained, kinds)) == here
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(worlds.trained, kinds)) == here


SHARED = """
import json, os, sys
sys.path.insert(0, sys.argv[1])
import fewstep.cli.main, worlds
found = [worlds.trained(worlds.small_tasks(kind), True, size) for kind, size in worlds.SHARED]
print(json.dumps(found))
assert fewstep.cli.main.main(sys.argv[2:]) == 0
os.environ["WORLD_FAULT"] = "raise 3" * (os.environ["RANK"] == "1")
sys.exit(fewstep.cli.main.main([*sys.argv[2:], "--iterations", "9"]))
"""


def test_two_processes_equal_one_and_fail_together(fewstep_cli, tmp_path):
    command = ["-c", SHARED, ROOT / "tests", "train", *FAULTY, "--cg-steps", 2, "--out", tmp_path / "shared"]
    first, second = run_pair(command, command, TORCHELASTIC_RUN_ID="test")
    alone = [worlds.trained(small_tasks(kind), False, size) for kind, size in worlds.SHARED]
    for _, out, err in (first, second):
        assert out, err
        assert_close(json.loads(out.splitlines()[0]), alone, rtol=1e-8, atol=1e-10)
    assert (first[0], second[0], first[2].count("Error: In process 1")) == (1, 1, 1)
    assert "the motor burned out" in first[2] and first[1].count("test return") == 1
    assert fewstep_cli("train", *FAULTY, "--cg-steps", 2, "--out", tmp_path / "alone")[0] == 0
    assert_close(weights(tmp_path / "shared"), weights(tmp_path / "alone"), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("goal", ["[-0.3, 0.2]", "-0.3,0.2", "(-.3 0.2)", " −0.3; +0.2 ", "goal.JSON"])
def test_a_goal_as_people_type_it(goal, run, fewstep_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "goal.JSON").write_text("[-0.3,\r\n 0.2]", encoding="utf-8-sig")
    status, out, _ = fewstep_cli("adapt", run, goal, "--steps", 2, "--out", "policy")
    assert status == 0 and "in 2 step(s) of 4 episodes" in out
    expected = rl.adapt(fewstep.load_learner(run), small_tasks(), (-0.3, 0.2), steps=2)
    assert_close(fewstep.load("policy").state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_adapting_takes_the_steps_and_leaves_the_learner():
    tasks = rl.Tasks("navigation", horizon=10)
    network = tasks.network()
    learner = fewstep.MAML(network, network.loss, 1, 0.1)
    before = {name: weight.clone() for name, weight in learner.state_dict().items()}
    east, west, still = (rl.adapt(learner, tasks, [x, 0], steps=k) for x, k in ((0.5, 10), (-0.5, 10), (0.5, 0)))
    assert east.act([0, 0])[0] > 0 > west.act([0, 0])[0]
    assert east.summary["by_steps"][-1] > east.summary["by_steps"][0] == still.summary["by_steps"][0]
    assert_close(still.extractor.state_dict(), learner.model.state_dict(), rtol=0, atol=0)
    assert_close(learner.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "task"), [("cheetah-direction", "Backwards"), ("doors", {"door": 5})])
def test_exports_act_as_the_policy_does(kind, task, fewstep_cli, tmp_path):
    tasks = small_tasks(kind)
    policy = rl.adapt(small_learner(tasks), tasks, task)
    policy.save(tmp_path / "policy")
    x = 3 * torch.randn(30, policy.describe()["observations"])
    expected = np.array([policy.act(row.numpy()) for row in x])
    assert len(np.unique(expected)) > 1
    for name in ("policy.onnx", "policy.pt2"):
        assert fewstep_cli("export", tmp_path / "policy", "--out", tmp_path / name)[0] == 0
    (found,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], {"input": x.numpy()})
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(torch.export.load(tmp_path / "policy.pt2").module()(x), expected, atol=1e-5)


def test_predict_gives_actions_and_names_a_row_with_a_gap(fewstep_cli, tmp_path):
    (tmp_path / "seen.csv").write_text("O2;O1\n0,25;0,5\n;1\n")
    status, out, err = fewstep_cli("predict", FIXTURES / "models-v1" / "policy.fewstep", tmp_path / "seen.csv")
    header, row = out.splitlines()
    assert (status, header, "lacks a value" in err) == (1, "input,prediction1,prediction2", True)
    action = fewstep.load(FIXTURES / "models-v1" / "policy.fewstep").act([0.5, 0.25])
    assert [float(cell) for cell in row.split(",")[1:]] == pytest.approx(action)


def test_a_run_and_a_policy_of_version_1_open_as_they_did(as_json):
    expected = json.loads((FIXTURES / "policy-v1.json").read_text())
    saved = fewstep.load(FIXTURES / "models-v1" / "policy.fewstep")
    assert saved.act([0.05, -0.02]).tolist() == pytest.approx(expected["action"], abs=1e-5)
    assert saved.extractor(torch.tensor([[0.05, -0.02]]))[0].tolist() == pytest.approx(expected["adapted"], abs=1e-5)
    network = fewstep.load_learner(FIXTURES / "policy-run-v1").model
    assert network(torch.tensor([[0.05, -0.02]]))[0].tolist() == pytest.approx(expected["outputs"], abs=1e-5)
    assert as_json("evaluate", FIXTURES / "policy-run-v1")["iteration"] == expected["iteration"]


def test_a_damaged_policy_is_refused(tmp_path):
    saved = checkpoints.load(FIXTURES / "models-v1" / "policy.fewstep")
    for change in ({"depth": 10**9}, {"width": 10**9}, {"spaces": {"observations": 2, "actions": {}}}):
        state = {"model": saved.state["model"] | {"policy": saved.state["model"]["policy"] | change}}
        (tmp_path / "policy").write_bytes(checkpoints.encode({"extractor": saved.tensors["network"]}, state))
        with pytest.raises(fewstep.FewstepError, match="is damaged"):
            fewstep.load(tmp_path / "policy")


def test_no_file_makes_an_environments_code_run(fewstep_cli, tmp_path):
    marker, source = tmp_path / "ran", tmp_path / "mine.py"
    source.write_text(f"open({str(marker)!r}, 'w').close()\nfrom worlds import doors")
    env = f"{source}:doors"
    assert fewstep_cli("train", "--env", env, *TINY, "--out", tmp_path / "run")[0] == 0
    marker.unlink()
    (tmp_path / "mine.toml").write_text(f"env = {json.dumps(env)}")
    adapt = ["adapt", tmp_path / "run", '{"door": 4}', "--out", tmp_path / "policy"]
    for command in (["evaluate", tmp_path / "run"], adapt, ["train", tmp_path / "mine.toml"]):
        status, _, err = fewstep_cli(*command)
        assert status == 1 and "runs no code" in err and f"--env {env}" in err
    assert fewstep.load_learner(tmp_path / "run").steps == 1 and not marker.exists()
    assert fewstep_cli(*adapt, "--env", f"{source.rename(tmp_path / 'moved.py')}:doors")[0] == 0 and marker.exists()
    status, _, err = fewstep_cli("evaluate", tmp_path / "run", "--env", "worlds:Faulty")
    assert status == 1 and "trained on doors, and this is another environment" in err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train navigation --method protonet", "These can: maml, gap, approx-gap, modgrad, cavia"),
        ("train navigation --backbone conv4", "A policy is an MLP"),
        ("train navigation --device cuda", "on the CPU"),
        ("train navigation --env worlds:doors", "built in"),
        ("train omniglot --env worlds:doors", "--env is for a policy"),
        ("train omniglot --dataset navigation", "does not suit"),
        ("train environment", "--env FILE.py:NAME"),
        ("train --env absent.py:Name", "There is no file absent.py"),
        ("train --env broken.py", "--env broken.py:NAME"),
        ("train --env broken.py:Name", "ZeroDivisionError: division by zero (line 2)"),
        ("train --env absent:Name", "No module named 'absent'"),
        ("train --env worlds:Door", "Did you mean 'doors'"),
        ("train --env CartPole-v1", "has no sample_task or set_task"),
        ("train navigation --discount 2", "from 0 to 1"),
        ("train --init RUN", "is a policy"),
        ("compare navigation --methods maml --fine-tuner svm", "Leave out --fine-tuner"),
        ("evaluate RUN --shots 3", "has no --shots"),
        ("evaluate RUN --env worlds:doors", "built in"),
        ("evaluate OLD --rollouts 3", "is not a policy"),
        ("diagnose RUN", "is a policy"),
        ("adapt RUN 0.3 --out policy", "two coordinates"),
        ("adapt RUN 0,3;0,2 --out policy", "two coordinates"),
        ("adapt RUN [NaN,0] --out policy", "two coordinates"),
        ("adapt RUN {x} --out policy", "is not JSON"),
        ("adapt RUN 0,0 --method ridge --out policy", "its own method"),
    ],
)
def test_a_mistake_gets_its_cause_and_writes_nothing(command, message, run, fewstep_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "broken.py").write_text("\n1 / 0")
    status, _, err = fewstep_cli(
        *({"RUN": run, "OLD": FIXTURES / "run-v1"}.get(word, word) for word in command.split())
    )
    assert (status, message in err) == (1, True), err
    assert {path.name for path in tmp_path.iterdir()} <= {"broken.py", "__pycache__"}


def test_numpys_numbers_can_be_saved(tmp_path):
    two, tasks = np.int64(2), rl.Tasks("cheetah-velocity", rollouts=np.int64(2), horizon=3, frame_skip=np.int64(2))
    network = tasks.network(width=two, depth=two)
    learner = fewstep.MAML(network, network.loss, two)
    rl.Trainer(learner, tasks, two, seed=two, max_kl=np.float32(0.5)).fit(1, validation_episodes=two, out=tmp_path)
    rl.adapt(learner, tasks, np.float32(1), steps=two).save(tmp_path / "policy")
    assert fewstep.load(tmp_path / "policy").summary["steps"] == 2


def test_mistakes_in_python():
    tasks, other = small_tasks(), small_tasks("doors")
    with pytest.raises(fewstep.FewstepError, match="Unknown option of navigation 'frame_skip'"):
        rl.Tasks("navigation", frame_skip=2)
    with pytest.raises(fewstep.FewstepError, match=r"MAML\(network, network.loss\)"):
        rl.Trainer(fewstep.MAML(tasks.network()), tasks)
    with pytest.raises(fewstep.FewstepError, match=r"The policy is for 2 observation.*has 7"):
        rl.evaluate(small_learner(tasks), other)
    with pytest.raises(fewstep.FewstepError, match=r"one observation of 7 number.*flatten"):
        rl.adapt(small_learner(other), other, {"door": 4}).act({"time": 0})


def test_flags_that_a_policy_does_not_read_are_named_and_an_estimate_writes_nothing(fewstep_cli, tmp_path):
    flags = ["--lr", 0.1, "--frame-skip", 2, "--reward", "distance", "--estimate", "--out", tmp_path / "run"]
    status, out, err = fewstep_cli("train", "navigation", *TINY, *flags)
    assert (status, out[:15], "No effect with gap: --lr, --frame-skip." in err) == (0, "Estimated time:", True)
    assert not (tmp_path / "run").exists()
