"""A comparison whose runs are made in several processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from fewstep.experiments import compare, side_by_side
from fewstep.experiments.run import iterations_made

SMALL = ["--engine", "plain", "--steps", "1", "--batch-size", "1", "--validation-episodes", "2", "--episodes", "4"]


def test_the_results_and_the_messages_are_those_of_one_process(fewstep_cli, tmp_path, two_threads):
    command = ["compare", "--methods", "maml", "ridge", "--seeds", 0, "--iterations", 50, *SMALL, "--json", "--out"]
    status, together, told = fewstep_cli(*command, tmp_path / "two")
    torch.set_num_threads(1)
    _, alone, expected = fewstep_cli(*command, tmp_path / "one")
    assert status == 0 and "2 runs at a time" in told and "at a time" not in expected
    assert told.count("iteration 50/50") == expected.count("iteration 50/50") == 2
    first, second = (json.loads(each)["differences"][0] for each in (together, alone))
    assert (first["mean"], first["ci95"]) == (second["mean"], second["ci95"])


def test_ctrl_c_saves_every_run_and_leaves_no_process(tmp_path):
    command = [sys.executable, "-m", "fewstep", "compare", "--methods", "maml", "anil", "--seeds", "0", *SMALL]
    command += ["--iterations", "1000000", "--validate-every", "1000000", "--out", tmp_path]
    runs = [tmp_path / f"{name}-seed0" for name in ("maml", "anil")]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, stderr=subprocess.PIPE) as process:
        deadline = time.monotonic() + 120
        while not all((run / "metrics.jsonl").exists() for run in runs) and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        told = process.communicate(timeout=60)[1]  # which ends when the workers, who share stderr, have ended too
    assert process.returncode == 130 and b"Traceback" not in told
    assert all(iterations_made(run) > 0 for run in runs)


@pytest.mark.parametrize(
    ("threads", "recipe", "flags", "workers"),
    [
        (2, "sinusoid", {}, 2),
        (16, "sinusoid", {}, 4),
        (2, "omniglot", {}, 1),
        (8, "omniglot", {}, 2),
        (2, "sinusoid", {"iterations": 5}, 1),
        (2, "sinusoid", {"device": "cuda"}, 1),
    ],
)
def test_how_many_runs_are_made_at_once(threads, recipe, flags, workers, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(side_by_side, "memory_limit", lambda: 2**40)
    planned = compare.plan(recipe, flags, ["maml", "gap"], [0, 1], Path("absent"))
    assert side_by_side.worker_count(planned) == workers
