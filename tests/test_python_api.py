"""`fewstep.train` and `fewstep.compare`, a researcher's own rule as a method, and the wording for Python callers."""

import ast
import json
import re
import runpy

import numpy as np
import pandas
import pytest
import torch
from helpers import ROOT
from PIL import Image

import fewstep
from fewstep.experiments import compare, reports
from fewstep.experiments.config import FIELDS

SMALL = {"iterations": 3, "validate_every": 3, "validation_episodes": 2, "test_episodes": 6, "engine": "plain"}
SINUSOID = SMALL | {"width": 4, "steps": 1, "test_steps": 1}
RULE = """
import pathlib, torch, fewstep
pathlib.Path(__file__).with_suffix(".ran").touch()

class Scaled(fewstep.Preconditioner):
    def initial(self, weight):
        return {"scale": torch.zeros(())}

    def precondition(self, gradient, learned, step):
        return learned["scale"].exp() * gradient
"""


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    monkeypatch.setattr(reports, "write_report", lambda *arguments: None)
    monkeypatch.setattr(compare, "comparison_page", lambda *arguments: "\n<title>fewstep: ")


def flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]


def weights(run):
    return fewstep.load_learner(run).state_dict()


def test_train_gives_the_commands_result(fewstep_cli, as_json, tmp_path):
    state = torch.get_rng_state()
    result = fewstep.train("sinusoid", out=tmp_path / "a", quiet=True, **SINUSOID | {"width": np.int64(4)})
    assert torch.equal(torch.get_rng_state(), state)
    _, out, _ = fewstep_cli("train", "sinusoid", "--out", tmp_path / "b", *flags(SINUSOID))
    assert out.startswith(str(result))
    assert result.record() == as_json("evaluate", tmp_path / "b")
    assert (result.metric, len(result.scores), result.folder) == ("mse", 6, tmp_path / "a")
    assert result.mean == pytest.approx(np.mean(result.scores))
    assert result.ci95 == pytest.approx(2.5706 * np.std(result.scores, ddof=1) / 6**0.5, rel=1e-3)
    assert re.fullmatch(r"<Result of gap in .*a: test mse [\d.]+ ± [\d.]+ over 6 tasks>", repr(result))


def test_a_data_frame_trains_as_its_file_does_and_is_not_kept(fewstep_cli, tmp_path):
    random = np.random.default_rng(0)
    frame = pandas.DataFrame({"pig": np.repeat(list("abcdefghij"), 8), "week": random.random(80)})
    frame["weight"] = 7 * frame.week + random.random(80)
    frame.to_parquet(tmp_path / "pigs.parquet")
    settings = SMALL | {"task": "pig", "target": "weight", "shots": 3, "width": 4}
    given = fewstep.train(data=frame, out=tmp_path / "a", quiet=True, **settings)
    saved = fewstep.train(data=tmp_path / "pigs.parquet", out=tmp_path / "b", quiet=True, **settings)
    assert (given.scores, len(given.scores), given.baselines) == (saved.scores, 2, saved.baselines)
    assert "2 values of 'pig' that training never saw" in str(given)
    assert "trained on data in memory" in fewstep_cli("evaluate", tmp_path / "a")[2]
    assert fewstep_cli("evaluate", tmp_path / "a", "--data", tmp_path / "pigs.parquet")[1].startswith(str(saved))
    with pytest.raises(fewstep.FewstepError, match=r"other rows than these\. Give the same `data`"):
        fewstep.train(data=frame.assign(weight=-frame.weight), out=tmp_path / "a", quiet=True, **settings)


class Photos(torch.utils.data.Dataset):
    classes = tuple("abcdef")

    def __init__(self, transform=lambda image: image):
        self.images, self.transform = torch.randint(256, (18, 3, 16, 16), dtype=torch.uint8), transform

    def __len__(self):
        return 18

    def __getitem__(self, index):
        return self.transform(self.images[index] / 255), torch.tensor(index // 3)


def test_a_dataset_trains_as_its_folders_do(tmp_path):
    photos, settings = Photos(), SMALL | {"ways": 2, "width": 2, "image_size": 16, "method": "protonet"}
    for index, image in enumerate(photos.images):
        (folder := tmp_path / "data" / photos.classes[index // 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.movedim(0, 2).numpy()).save(folder / f"{index:02}.png")
    for name, data in (("a", photos), ("b", tmp_path / "data")):
        fewstep.train(data=data, out=tmp_path / name, quiet=True, **settings)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": Photos(lambda image: image * torch.rand(())), "backbone": "conv4"}, "Remove its random transform"),
        ({"data": Photos(lambda image: image - 0.5), "backbone": "conv4"}, "without normalising them"),
        ({"data": 7, "backbone": "conv4"}, "Give `data` a path, a data frame, or a Dataset"),
        ({"inner_rl": 0.1}, "Unknown setting 'inner_rl'. Did you mean 'inner_lr'"),
        ({"shots": 0}, "`shots` must be from 1"),
        ({"method": torch.nn.Linear}, "is not an inner rule"),
        ({"method": fewstep.Preconditioner}, "Define its abstract methods"),
        ({"method": "mine.py"}, "mine.py:CLASS"),
        ({"backbone": "conv4"}, "Set `backbone` to mlp"),
    ],
)
def test_mistakes_are_named_in_pythons_words(settings, message, tmp_path):
    with pytest.raises(fewstep.FewstepError, match=message):
        fewstep.train(out=tmp_path / "run", quiet=True, **settings)
    assert not list(tmp_path.iterdir())


def test_no_message_below_the_command_line_spells_out_a_flag():
    """Such a message would tell a Python caller of a flag. `errors.option` and `errors.advice` suit both."""
    flag = re.compile("(?<![\\w-])--(" + "|".join(name.replace("_", "-") for name in [*FIELDS, "out"]) + r")\b")
    found = []
    for path in (ROOT / "src" / "fewstep").rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        allowed = [
            node
            for node in ast.walk(tree)
            if (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
            or (isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("advice", "setting", "Recipe"))
        ]
        exempt = {id(inner) for node in allowed for inner in ast.walk(node)}
        for node in ast.walk(tree) if not {"cli", "recipes"} & set(path.parts[-2:]) else ():
            text = node.value if isinstance(node, ast.Constant) and id(node) not in exempt else ""
            if isinstance(text, str) and flag.search(text) and "`fewstep " not in text:
                found.append(f"{path.name}:{node.lineno}")
    assert found == []


def test_a_users_rule_enters_a_comparison_as_a_class_and_as_a_file(as_json, tmp_path):
    (file := tmp_path / "mine.py").write_text(RULE)
    rule = runpy.run_path(str(file))["Scaled"]
    result = fewstep.compare("sinusoid", methods=["maml", rule], seeds=[0, 1], out=tmp_path / "a", **SINUSOID)
    command = ["compare", "--methods", "maml", f"{file}:Scaled", "--seeds", 0, 1, "--out", tmp_path / "b"]
    record = as_json(*command, *flags(SINUSOID))
    assert result.mean == {each["method"]: each["mean"] for each in record["methods"]}
    assert (result.metric, result.scores["Scaled"].shape, set(result.ci95)) == ("mse", (2, 6), {"maml", "Scaled"})
    assert result.mean["Scaled"] == pytest.approx(result.scores["Scaled"].mean())
    assert result.mean["Scaled"] != result.mean["maml"]
    assert "maml − Scaled" in repr(result)
    learned = fewstep.load_learner(tmp_path / "b" / "Scaled-seed1", method=rule).preconditioner.learned()
    assert all(each["scale"] != 0 for each in learned.values())


def test_a_run_of_a_users_rule_runs_no_code_until_it_is_named_again(fewstep_cli, as_json, tmp_path):
    (file := tmp_path / "mine.py").write_text(RULE)
    run, named, ran = tmp_path / "run", ["--method", f"{file}:Scaled"], file.with_suffix(".ran")
    result = fewstep.train(out=run, method=named[1], quiet=True, **SINUSOID)
    (points := tmp_path / "points.csv").write_text("x,y\n1,2\n2,1\n3,0\n")
    (recipe := tmp_path / "mine.toml").write_text(f"method = {json.dumps(named[1])}")
    file.write_text(f"{RULE}# a comment changes nothing\n")
    ran.unlink()
    adapt = ["adapt", run, points, "--out", tmp_path / "model"]
    for command in (["evaluate", run], ["diagnose", run], adapt, ["train", recipe, "--out", tmp_path / "other"]):
        status, _, err = fewstep_cli(*command)
        assert (status, "runs no code" in err, named[1] in err, ran.exists()) == (1, True, True, False)
    with pytest.raises(fewstep.FewstepError, match="give method=Scaled again"):
        fewstep.load_learner(run)
    assert as_json("evaluate", run, *named)["mean"] == result.mean
    assert fewstep_cli(*adapt, *named)[0] == 0
    ran.unlink()
    assert np.isfinite(fewstep.load(tmp_path / "model").predict({"x": 1.5})[0].prediction)
    assert not ran.exists()


def test_a_rule_that_was_edited_does_not_pass_for_the_one_that_was_trained(fewstep_cli, tmp_path):
    (file := tmp_path / "mine.py").write_text(RULE)
    command = ["compare", "--methods", f"{file}:Scaled", "--seeds", 0, "--out", tmp_path / "runs", *flags(SINUSOID)]
    assert fewstep_cli(*command)[0] == 0
    file.write_text(RULE.replace(".exp()", ".mul(2).exp()"))  # the same at its starting values
    for again in (command, ["evaluate", tmp_path / "runs" / "Scaled-seed0", "--method", f"{file}:Scaled"]):
        status, _, err = fewstep_cli(*again)
        assert (status, "Scaled computes other values than when" in err) == (1, True)


def test_the_help_has_every_setting_once_and_the_common_ones_first(capsys):
    from fewstep.cli.arguments import flag, parse

    with pytest.raises(SystemExit):
        parse(["train", "--help"])
    text = capsys.readouterr().out
    listed = re.findall(r"(?m)^  (--[\w-]+)", text)
    assert sorted(listed) == sorted([*map(flag, FIELDS), "--out", "--estimate"])
    assert listed[:4] == ["--out", "--data", "--target", "--task"]
    assert text.index("\nImages:") < text.index("\n  --flips") < text.index("\nTables:")
