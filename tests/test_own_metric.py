"""`metric=` in `evaluate` and `fit`."""

import itertools
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, classification, contents
from scipy import stats
from torch import nn

import fewstep
from fewstep.data import SinusoidTasks
from fewstep.training import checkpoints
from fewstep.training.evaluation import better_sign
from fewstep.training.intervals import ci95

HELD_OUT = list(itertools.islice(SinusoidTasks("val"), 3))


def mae(outputs, targets):
    return (outputs - targets).abs().mean()


def fit(folder, iterations, **options):
    torch.manual_seed(0)
    learner = fewstep.MAML(nn.Linear(1, 1), F.mse_loss, steps=1)
    trainer = fewstep.Trainer(learner, SinusoidTasks(), 1, lr=0.1, engine="plain")
    return trainer.fit(iterations, **{"validation": HELD_OUT, "validate_every": 1, "out": folder} | options)


@pytest.mark.parametrize("count", [2, 5, 600])
def test_the_interval_is_students(count):
    values = np.random.default_rng(0).normal(size=count)
    assert ci95(values) == pytest.approx(stats.t.interval(0.95, count - 1, scale=stats.sem(values))[1], rel=1e-6)
    assert np.isnan([ci95(values[:1]), ci95([*values, np.inf])]).all()


@pytest.mark.parametrize("count", [3, 30], ids=["in turn", "traced"])
def test_the_score_is_the_mean_of_the_metric(count):
    learner = fewstep.MAML(nn.Linear(1, 1), F.mse_loss, steps=1)
    tasks = list(itertools.islice(SinusoidTasks(), count))
    values = [mae(learner.adapt(*task[:2])(task.query_x), task.query_y).item() for task in tasks]
    score = fewstep.evaluate(learner, tasks, metric=lambda outputs, y: np.abs(outputs.numpy() - y.numpy()).mean())
    assert (score.mean, score.ci95) == pytest.approx((np.mean(values), ci95(values)), rel=1e-5)
    assert (score.metric, score.higher_is_better, score.episodes) == ("metric", None, count)


def test_a_metric_named_like_a_built_in_one_takes_neither_its_direction_nor_its_unit():
    def accuracy(outputs, targets):
        return 100 * (outputs.argmax(1) == targets).double().mean()

    learner, tasks = fewstep.MAML(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3))), [classification((3,))] * 2
    for head in (None, fewstep.heads.Ridge()):
        built_in, own = (fewstep.evaluate(learner, tasks, fine_tuner=head, metric=m) for m in (None, accuracy))
        assert own.mean == pytest.approx(100 * built_in.mean)
        assert (built_in.higher_is_better, own.higher_is_better, own.metric) == (True, None, "custom accuracy")
    with pytest.raises(fewstep.FewstepError, match="which way"):
        better_sign(own.metric)


@pytest.mark.parametrize(("higher", "choose"), [(True, max), (False, min)])
def test_the_direction_picks_the_best_checkpoint_across_a_restart(higher, choose, tmp_path):
    for iterations in (4, 8):
        rows = fit(tmp_path, iterations, metric=mae, higher_is_better=higher)
    best = choose(rows, key=lambda row: row["validation"]["mean"])
    expected = {"iteration": best["iteration"], "metric": "mae", "higher_is_better": higher}
    assert checkpoints.load(tmp_path / "best.safetensors").state.items() >= expected.items()
    assert best["validation"]["higher_is_better"] is higher


def lower(metric):
    return {"metric": metric, "higher_is_better": False}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, lower(mae)),
        (lower(mae), {}),
        (lower(mae), {"metric": mae, "higher_is_better": True}),
        (lower(lambda a, b: mae(a, b)), lower(lambda a, b: (a - b).abs().max())),
    ],
)
def test_another_metric_cannot_resume(one, other, tmp_path):
    fit(tmp_path, 1, **one)
    before = contents(tmp_path)
    with pytest.raises(fewstep.FewstepError, match="another `metric`"):
        fit(tmp_path, 2, **other)
    assert contents(tmp_path) == before


def test_a_run_of_format_1_keeps_its_built_in_metric(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "run-v1", tmp_path / "run")
    trainer = fewstep.Trainer(fewstep.load_learner(run), SinusoidTasks())
    with pytest.raises(fewstep.FewstepError, match="another `metric`"):
        trainer.fit(21, validation=HELD_OUT, out=run, **lower(mae))


def test_a_metric_that_records_its_calls_sees_only_real_outputs(tmp_path):
    seen = []
    fit(tmp_path, 1, **lower(lambda outputs, _: seen.append(outputs) or 0.0))
    assert len(seen) == len(HELD_OUT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": mae}, "which way is better"),
        ({"higher_is_better": True}, "Give both"),
        ({"metric": mae, "higher_is_better": "max"}, "True or False"),
        (lower("accuracy"), "must be a function"),
        (lower(torch.sub), r"one number for each task, not shape \(10, 1\)"),
        (lower(mae) | {"validation": None}, "as `validation`"),
        ({"validation_episodes": 0}, "validation_episodes"),
        ({"validation_steps": -1}, "validation_steps"),
    ],
)
def test_mistakes_are_explained(options, message, tmp_path):
    with pytest.raises(fewstep.FewstepError, match=message):
        fit(tmp_path, 1, **options)
