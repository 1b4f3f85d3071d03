"""train, evaluate, adapt, predict and export on tables."""

import json

import numpy as np
import onnxruntime
import pandas
import pytest
from helpers import ROOT, TINY, machines, pictures, read_csv, write_table
from sklearn.linear_model import Ridge

import fewstep
from fewstep.analysis import baselines
from fewstep.cli.main import main
from fewstep.experiments.held_out import held_out_data
from fewstep.experiments.run import open_run

COLUMNS = ["--task", "machine", "--target", "power"]
NEW = machines(1, first=99, sizes=(30, 31))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("table") / "machines.csv", machines(20))


@pytest.fixture(scope="module")
def run(table):
    flags = ["--iterations", 60, "--batch-size", 4, "--test-episodes", 12, "--validation-episodes", 8]
    flags += ["--method", "ridge"]
    assert main(list(map(str, ["train", "--data", table, *COLUMNS, *flags, "--out", table.parent / "run"]))) == 0
    return table.parent / "run"


def test_the_score_is_that_of_adapt_and_predict_in_the_targets_units(run, table, as_json):
    data, frame = held_out_data(open_run(run), "test"), pandas.read_csv(table, dtype={"machine": str})
    frame, tasks = frame.sort_values(["machine", "power"]), data.tasks("test")
    errors = []
    for support, query in map(tasks.rows, range(12)):
        predicted = [each.prediction for each in fewstep.adapt(run, frame.iloc[support]).predict(frame.iloc[query])]
        errors.append(((predicted - frame.power.iloc[query]) ** 2).mean())
    score, by_machine = as_json("evaluate", run), np.reshape(errors, (3, 4)).mean(0)
    assert score["mean"] == pytest.approx(np.mean(errors), rel=1e-2)
    assert score["ci95"] == pytest.approx(3.182 * by_machine.std(ddof=1) / 2, rel=1e-2)
    assert score["mean"] < 0.2 * frame.groupby("machine").power.var().mean()


def test_the_baselines_are_scikit_learns(run, monkeypatch):
    data = held_out_data(open_run(run), "test")
    monkeypatch.setattr(baselines, "PENALTIES", (1e9, 0.1))
    ours = baselines.baseline_scores(data.groups, data.tasks("val"), data.tasks("test"), 8, 1)
    (support, query), x, y = data.tasks("test").rows(0), data.groups.values.astype(float), data.groups.answers
    training = np.concatenate([data.groups.rows[name] for name in data.groups.split["train"]])

    def error(rows):
        return ((Ridge(0.1 * x[rows].var(0).sum()).fit(x[rows], y[rows]).predict(x[query]) - y[query]) ** 2).mean()

    assert ours["support mean"] == pytest.approx([((y[query] - y[support].mean()) ** 2).mean()])
    assert ours["ridge on the support set"] == pytest.approx([error(support)])
    assert ours["one pooled ridge model"] == pytest.approx([error(training)])
    assert {"Against simple baselines", "Example tasks"} <= pictures(run).keys()
    assert baselines.against("mse", [2, 4.1, 8], "half", [1, 2, 4]).verdict == "the baseline is better"
    assert baselines.against("accuracy", [0.5, 0.9], "mixed", [0.6, 0.7]).verdict == "too close to tell"


def test_evaluate_on_other_rows_leaves_out_the_tasks_it_has_seen(run, as_json, fewstep_cli, tmp_path):
    other = write_table(tmp_path / "other.tsv", [row[::-1] for row in machines(20)], delimiter="\t")
    assert as_json("evaluate", run, "--data", other) == as_json("evaluate", run)
    seen = json.loads((run / "split.json").read_text())["train"]
    rows = [row for row in machines(23) if row[0] in ("machine", "20", "21", "22", *seen)]
    assert (
        "using 3 of its tasks, and leaving out 12"
        in fewstep_cli("evaluate", run, "--data", write_table(other, rows))[2]
    )


def test_predict_names_bad_rows_and_exports_agree(run, fewstep_cli, tmp_path):
    support, model = write_table(tmp_path / "support.csv", NEW[:11]), tmp_path / "model"
    assert "Estimated MSE" in fewstep_cli("adapt", run, support, "--out", model)[1]
    rows = [
        NEW[0][:5],
        ["99", 0.5, "NIGHT", "2024-03-11", ""],
        ["99", "high", "day", "", 1],
        ["99", 0.1, "", "", 900],
        ["99", 0.1, "dusk", "", 900],
        ["07", 0.1, "day", "", 900],
    ]
    status, out, err = fewstep_cli("predict", model, write_table(tmp_path / "rows.csv", [row[::-1] for row in rows]))
    assert (status, [row["input"] for row in read_csv(out)]) == (1, ["1", "3"])
    assert all(
        words in err for words in ("row 2 (line 3), column 'load'", "'dusk' was rare or absent", "adapted to '99'")
    )

    assert fewstep_cli("export", model, "--out", tmp_path / "m.onnx")[0] == 0
    x = np.array([[19793, 0.5, np.nan, 1], [np.nan, 0.1, 900, np.nan]], np.float32)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["prediction"], {"input": x})
    assert exported == pytest.approx([float(row["prediction"]) for row in read_csv(out)], rel=1e-5)

    status, out, err = fewstep_cli("predict", model, write_table(tmp_path / "short.csv", [row[:2] for row in rows]))
    assert (status, out, "short.csv has no column 'day'" in err) == (1, "", True)
    assert "has 2 tasks" in fewstep_cli("adapt", run, write_table(support, machines(2)), "--out", tmp_path / "b")[2]
    assert "too few examples" in fewstep_cli("adapt", run, write_table(support, NEW[:2]), "--out", tmp_path / "b")[1]


@pytest.mark.parametrize(
    ("flags", "classes"),
    [
        ([*COLUMNS, "--method", "gap"], None),
        ([*COLUMNS, "--method", "reptile-wc"], None),
        ([*COLUMNS, "--method", "zero-maml"], None),
        ([*COLUMNS, "--method", "ridge-mixture", "--depth", 3], None),
        (["--task", "machine", "--target", "shift", "--method", "proto-maml"], ["day", "night"]),
        (["--task", "machine", "--target", "shift", "--method", "maml"], ["day", "night"]),
        (["--task", "machine", "--target", "shift", "--method", "svm"], ["day", "night"]),
        (["--target", "machine"], ["27", "28", "29"]),
        (["--target", "machine", "--method", "maml"], ["27", "28", "29"]),
        (["--target", "machine", "--method", "classical-hv"], ["27", "28", "29"]),
    ],
)
def test_each_kind_of_table_goes_through_every_command(flags, classes, table, as_json, fewstep_cli, tmp_path):
    run, support = (
        tmp_path / "run",
        write_table(tmp_path / "s.csv", NEW if "--task" in flags else machines(3, first=27)),
    )
    status, out, _ = fewstep_cli("train", "--data", table, *flags, *TINY, "--out", run)
    assert (status, "ridge on the support set" in out) == (0, True)
    assert as_json("diagnose", run)["mean"] == as_json("evaluate", run)["mean"]
    assert "Against simple baselines" in pictures(run)
    summary = as_json("adapt", run, support, "--out", tmp_path / "model")
    assert (fewstep.load(tmp_path / "model").classes, summary["tested"]) == (classes, summary["examples"])
    assert len(read_csv(fewstep_cli("predict", tmp_path / "model", support)[1])) == summary["examples"]


def test_compare_counts_each_machine_once(table, as_json, tmp_path):
    flags = ["--methods", "ridge", "maml", "--seeds", 0, *TINY, "--test-episodes", 8, "--out", tmp_path]
    ridge, score = (
        as_json("compare", "--data", table, *COLUMNS, *flags)["methods"][0],
        as_json("evaluate", tmp_path / "ridge-seed0"),
    )
    assert (ridge["mean"], ridge["ci95"]) == pytest.approx((score["mean"], score["ci95"]))


def test_names_stay_text_in_the_report(fewstep_cli, tmp_path):
    rows = [["$\\x$", "<b>", "shift", "day", "noise", "$<b>\\$"], *machines()[1:]]
    command = ["train", "--data", write_table(tmp_path / "a.csv", rows), "--task", rows[0][0], "--target", rows[0][5]]
    assert fewstep_cli(*command, *TINY, "--out", tmp_path / "run")[0] == 0
    assert "<b>" not in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


def test_a_lone_row_is_spelt_as_the_training_table_was(fewstep_cli, tmp_path):
    def german(name, rows):
        spelt = [
            [m, f"{1000 + 1000 * load:,.0f}".replace(",", "."), f"{day[8:]}.03.2024", str(y).replace(".", ",")]
            for m, load, _, day, _, y in rows
        ]
        return write_table(tmp_path / name, [["machine", "rpm", "day", "power"], *spelt], delimiter=";")

    run = tmp_path / "run"
    assert fewstep_cli("train", "--data", german("all.csv", machines()[1:]), *COLUMNS, *TINY, "--out", run)[0] == 0
    model = fewstep.adapt(run, german("support.csv", NEW[1:11]))
    (spelt,) = model.predict(
        write_table(tmp_path / "one.csv", [["rpm", "day"], ["1.500", "05.03.2024"]], delimiter=";")
    )
    assert spelt == model.predict(pandas.Series({"rpm": 1500, "day": "2024-03-05"}))[0]


def test_copies_of_rows_do_not_flatter_the_estimate(run, tmp_path):
    once, thrice = (write_table(tmp_path / f"{n}.csv", [NEW[0], *NEW[1:7] * n]) for n in (1, 3))
    assert fewstep.adapt(run, thrice).summary == fewstep.adapt(run, once).summary


def test_one_test_task_gives_no_verdict_and_codes_are_classes(fewstep_cli, tmp_path):
    rows = [
        ["machine", "load", "photo", "power"],
        *([r[0], r[1], "a.jpg", f"0{n % 2}"] for n, r in enumerate(machines(4)[1:])),
    ]
    out = fewstep_cli(
        "train",
        "--data",
        write_table(tmp_path / "a.csv", rows),
        *COLUMNS,
        *TINY,
        "--method",
        "maml",
        "--out",
        tmp_path / "r",
    )[1]
    assert all(words in out for words in ("test accuracy", "1 value of 'machine'", "one task is too few"))
    assert "better" not in out


@pytest.mark.parametrize("method", ["ridge", "maml"])
def test_the_estimate_is_that_of_adapting_without_each_row(method, table, fewstep_cli, tmp_path):
    fewstep_cli("train", "--data", table, *COLUMNS, *TINY, "--method", method, "--out", tmp_path)
    rows = [dict(zip(NEW[0], row, strict=True)) for row in NEW[1:6]]
    guesses = [fewstep.adapt(tmp_path, rows[:n] + rows[n + 1 :]).predict(rows[n])[0].prediction for n in range(5)]
    errors = [(guess - row["power"]) ** 2 for guess, row in zip(guesses, rows, strict=True)]
    assert fewstep.adapt(tmp_path, rows).summary["mean"] == pytest.approx(np.mean(errors), rel=1e-3)


def test_a_sinusoid_run_takes_a_table_of_x_and_y():
    run, task = ROOT / "tests" / "fixtures" / "run-v1", next(iter(fewstep.data.SinusoidTasks("test")))
    model = fewstep.adapt(run, [{"x": x} for x in task.support_x[:, 0].tolist()], task.support_y[:, 0], steps=2)
    assert np.allclose(model(task.query_x), fewstep.load_learner(run).adapt(*task[:2], steps=2)(task.query_x)[:, 0])
