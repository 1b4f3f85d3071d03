"""The default for tables, as a user meets it: train, adapt to many groups, predict with intervals, and export."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import pictures, read_csv

import fewstep

ROLES = {"task": "pig", "target": "weight", "shots": 3, "test_episodes": 12, "validation_episodes": 4, "quiet": True}


def pigs(count, first=0, weeks=12):
    """Each pig has its own start and its own rate along a shared curve. Its feed is constant."""
    random, pig, week = np.random.default_rng(first), np.repeat(np.arange(count), weeks), np.tile(range(weeks), count)
    start, rate = random.normal([25, 1], [3, 0.1], (count, 2))[pig].T
    weight = start + rate * (4 + pig % 2 + 0.2 * week) * week + random.normal(0, 1, len(pig))
    feed = np.array(["oats", "barley"])[pig % 2]
    return pd.DataFrame({"pig": [f"p{first + each}" for each in pig], "week": week, "feed": feed, "weight": weight})


NEW = pigs(40, first=100)
EARLY, LATER = NEW[NEW.week < 3], NEW[NEW.week >= 3]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return fewstep.train(data=pigs(40), time="week", out=tmp_path_factory.mktemp("pigs"), iterations=60, **ROLES)


@pytest.fixture(scope="module")
def model(result):
    return fewstep.adapt(result.folder, EARLY)


def widths(model, rows):
    found = model.predict_frame(rows, interval=0.9)
    return (found.high - found.low).to_numpy()


def test_forecasts_follow_the_curve_and_the_estimate_and_the_intervals_hold(result, model):
    found, errors = model.predict_frame(LATER, interval=0.9), model.evaluate(LATER)
    assert found.index.equals(LATER.index)
    assert errors.rmse == pytest.approx(((found.prediction - LATER.weight) ** 2).mean() ** 0.5, rel=1e-4)
    assert errors.mae == pytest.approx((found.prediction - LATER.weight).abs().mean(), rel=1e-4)
    assert errors.coverage == pytest.approx(LATER.weight.between(found.low, found.high).mean())
    assert errors.rmse < 6 and 0.8 < errors.coverage < 0.97
    assert 0.5 < model.summary["mean"] / errors.mean < 2
    assert [each.in_order for each in result.errors] == [True]
    assert any("mixed model" in each.name for each in result.baselines)
    assert {"Example tasks", "Error against the number of rows"} <= pictures(result.folder).keys()


def test_the_shipped_prior_has_learned_from_the_test_groups_too(model):
    assert model.summary["held_out"][0]["groups"] == 40


def test_intervals_narrow_with_rows_and_widen_past_the_training_range(model, caplog):
    row = pd.DataFrame({"pig": "p100", "week": [11, 20, 40], "feed": "oats"})
    assert (np.diff(model.predict_frame(row).prediction) > 30).all() and (np.diff(widths(model, row)) > 0).all()
    assert (
        widths(model.add(NEW[NEW.week < 9]), row)[0] < widths(model, row)[0] < widths(model, row.assign(pig="new"))[0]
    )
    assert "no rows of pig 'new', so it gives the population's prediction" in caplog.text
    assert [each.known_rows for each in model.predict(row.assign(pig=["P100 ", "p101", "new"]))] == [3, 3, 0]


def test_an_unseen_level_or_a_missing_number_widens_the_interval(model):
    rows = pd.DataFrame({"pig": "new", "week": [5, 5, None], "feed": ["oats", "maize", "oats"]})
    usual, *others = widths(model, rows)
    assert min(others) > usual


def test_adding_rows_equals_adapting_to_all_at_once_in_any_order(result, model):
    rows = NEW[NEW.week < 6]
    at_once, grown = fewstep.adapt(result.folder, rows[::-1]), fewstep.adapt(model, rows)
    pd.testing.assert_frame_equal(grown.predict_frame(LATER, interval=0.8), at_once.predict_frame(LATER, interval=0.8))
    assert grown.summary["examples"] == len(rows) and model.summary["examples"] == len(EARLY)
    assert grown.evaluate(NEW).rows == (NEW.week >= 6).sum()
    with pytest.raises(fewstep.FewstepError, match="no row here that the model was not adapted to"):
        grown.evaluate(rows)


def test_a_group_may_have_one_row_or_a_thousand(result):
    many = pd.DataFrame({"pig": "big", "week": np.linspace(0, 11, 1000), "feed": "oats"})
    many["weight"] = 30 + (4 + 0.2 * many.week) * many.week + np.random.default_rng(0).normal(0, 1, 1000)
    model = fewstep.adapt(result.folder, pd.concat([many, NEW[:1]]))
    big, small = model.predict([{"pig": name, "week": 10, "feed": "oats"} for name in ("big", "p100")])
    assert big.prediction == pytest.approx(90, abs=1) and small.prediction == pytest.approx(NEW.weight[0] + 60, abs=8)


def test_a_typing_slip_is_named_and_does_not_move_the_forecast(result):
    rows = NEW[:8].copy()
    clean, rows.loc[4, "weight"] = fewstep.adapt(result.folder, rows), 10 * rows.weight[4]
    slipped = fewstep.adapt(result.folder, rows)
    assert [each["label"] for each in slipped.summary["suspects"]] == [pytest.approx(rows.weight[4])]
    assert slipped.predict(NEW[9:10])[0].prediction == pytest.approx(clean.predict(NEW[9:10])[0].prediction, abs=1)


def test_the_commands(result, model, fewstep_cli, as_json, tmp_path):
    early, later, saved = tmp_path / "early.csv", tmp_path / "later.csv", tmp_path / "pigs.fewstep"
    EARLY.to_csv(early, index=False), LATER.to_csv(later, index=False, sep=";", decimal=",")
    assert "Estimated RMSE for predicting later rows" in fewstep_cli("adapt", result.folder, early, "--out", saved)[1]
    rows = read_csv(fewstep_cli("predict", saved, later, "--interval", 0.9, "--keep", "pig", "week")[1])
    assert list(rows[0]) == ["input", "prediction", "low", "high", "pig", "week"]
    assert [row["pig"] for row in rows] == LATER.pig.tolist()
    assert [float(row["low"]) for row in rows] == pytest.approx(model.predict_frame(LATER, interval=0.9).low, rel=1e-5)
    assert as_json("evaluate", saved, "--data", later)["rmse"] == pytest.approx(model.evaluate(LATER).rmse)
    assert as_json("adapt", saved, later, "--out", tmp_path / "more.fewstep")["examples"] == len(NEW)
    assert "above 0 and below 1" in fewstep_cli("predict", saved, later, "--interval", 90)[2]


def test_an_export_carries_the_groups_and_the_interval(model, tmp_path):
    model.export(tmp_path / "pigs.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "pigs.onnx")
    feed, week, pig = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    oats = feed["levels"].index("oats")
    x = np.array([[oats, 7, pig["levels"].index("p104")], [oats, 20, -1]], np.float32)
    expected = model.predict_frame(pd.DataFrame({"week": [7, 20], "feed": "oats", "pig": ["p104", "x"]}), interval=0.9)
    for name in ("prediction", "low", "high"):
        assert session.run([name], {"input": x})[0] == pytest.approx(expected[name], rel=1e-4)
    assert week["name"] == "week" and model(torch.tensor(x)).tolist() == pytest.approx(expected.prediction, rel=1e-4)


def test_without_a_time_both_uses_are_tested_and_a_date_column_is_a_time(tmp_path):
    rows = pigs(20)
    random, first = fewstep.train(data=rows, out=tmp_path / "a", iterations=20, **ROLES).errors
    assert (random.in_order, first.in_order) == (False, True) and first.rmse > random.rmse
    rows["week"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * rows.week, "D")
    (dated,) = fewstep.train(
        data=rows.sample(frac=1, random_state=0), out=tmp_path / "b", iterations=20, **ROLES
    ).errors
    assert dated.in_order and dated.rmse > random.rmse


def test_a_skewed_positive_target_gets_positive_bounds(tmp_path):
    rows = pigs(20).assign(weight=lambda rows: np.exp(rows.weight / 15))
    fewstep.train(data=rows, out=tmp_path, iterations=30, **ROLES)
    assert fewstep.adapt(tmp_path, rows[:1]).predict_frame(rows, interval=0.99).low.min() >= 0


@pytest.mark.parametrize("count", [2, 3])
def test_classes_get_probabilities_near_the_true_ones(count, tmp_path):
    random, group = np.random.default_rng(0), np.repeat(np.arange(120), 20)
    x = random.normal(size=len(group))
    truth = torch.tensor(np.outer(x, [1, -1, 0][:count]) + random.normal(size=(120, count))[group]).softmax(1).numpy()
    y = (random.random((len(x), 1)) > truth.cumsum(1)).sum(1)
    rows = pd.DataFrame({"pig": group, "x": x, "weight": np.array(["ill", "thin", "well"])[y]})
    new, known = group >= 60, np.arange(len(x)) % 20 < 10
    fewstep.train(data=rows[~new], out=tmp_path, iterations=30, **ROLES)
    model, asked = fewstep.adapt(tmp_path, rows[new & known]), new & ~known
    found, best = model.predict_frame(rows[asked]), -np.log(truth[asked, y[asked]]).mean()
    assert abs(found.probability.mean() - (found.prediction == rows.weight[asked]).mean()) < 0.05
    assert model.evaluate(rows[asked]).log_loss < min(best + 0.13, model.evaluate(rows[asked].assign(pig=-1)).log_loss)


@pytest.mark.parametrize(
    ("rows", "message"),
    [(pigs(4), "takes at least 5"), (pigs(1), "has 1 task"), (pigs(9).assign(weight=3.5), "3.5 in every")],
    ids=["few groups", "one group", "one value"],
)
def test_too_little_to_learn_from_is_refused(rows, message, tmp_path):
    with pytest.raises(fewstep.FewstepError, match=message):
        fewstep.train(data=rows, out=tmp_path, **ROLES)
