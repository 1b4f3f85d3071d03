"""Runs that are resumed under other settings or defaults, alone and in a comparison."""

import dataclasses
import json
import shutil

import pytest
from helpers import ROOT

import fewstep
from fewstep.experiments.compare import check_same_inputs, check_same_training
from fewstep.experiments.data import Data
from fewstep.experiments.resolve import resolve
from fewstep.experiments.resuming import begin_run, earlier_config
from fewstep.experiments.run import open_run

FIXTURES = ROOT / "tests" / "fixtures"


def copies(name, folder):
    return [open_run(shutil.copytree(FIXTURES / name, folder / each)) for each in "ab"]


def resumed(run, **changes):
    begin_run(run.folder, Data(run.config.updated(changes), None))
    return open_run(run.folder)


def test_a_run_keeps_the_defaults_that_it_began_with():
    earlier = earlier_config(FIXTURES / "policy-run-v1")
    assert resolve(earlier["dataset"], {})["inner_loss"] == "ratio"
    assert resolve(earlier["dataset"], {}, earlier=earlier)["inner_loss"] == "log"
    assert resolve(earlier["dataset"], {"inner_loss": "ratio"}, earlier=earlier)["inner_loss"] == "ratio"


def test_a_run_records_what_shaped_its_earlier_iterations(tmp_path):
    run, _ = copies("run-v1", tmp_path)  # 20 iterations of a cosine schedule
    assert resumed(run, test_episodes=9).superseded == ()
    assert resumed(run, precision="bf16").caveats() == ["Until iteration 20, precision was fp32."]
    assert resumed(run, precision="fp32").superseded == ()  # no step was made in between
    longer = resumed(resumed(run, iterations=30), iterations=40)
    assert longer.caveats()[1:] == ["The schedule was set for 20 iterations, and was stretched after 20."]


@pytest.mark.parametrize(("setting", "value"), [("iterations", 40), ("precision", "bf16")])
def test_a_comparison_does_not_mix_changed_runs_with_new_ones(setting, value, tmp_path):
    runs = copies("run-v1", tmp_path)
    planned = {run.folder: run.config.updated({setting: value, "seed": seed}) for seed, run in enumerate(runs)}
    begun = {run.folder: run for run in runs}
    check_same_training(planned, begun)
    begun.popitem()
    with pytest.raises(fewstep.FewstepError, match=f"began with `{setting}` {runs[0].config[setting]} and"):
        check_same_training(planned, begun)


@pytest.mark.parametrize("differing", ["split", "started from different weights"])
def test_a_comparison_does_not_mix_splits_or_starts(differing, tmp_path):
    runs = copies("table-run-v1", tmp_path)
    check_same_inputs(runs)
    if differing == "split":
        split = runs[1].split()
        (runs[1].folder / "split.json").write_text(json.dumps(split | {"val": split["test"], "test": split["val"]}))
    else:
        runs = [dataclasses.replace(run, origin=run.folder.name) for run in runs]
    with pytest.raises(fewstep.FewstepError, match=differing):
        check_same_inputs(runs)
