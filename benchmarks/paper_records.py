"""The experiments of papers.toml, what papers.py has recorded of their runs, and the published figures."""

import csv
import json
import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from fewstep.experiments.methods import METHODS

PLAN = tomllib.loads(Path(__file__).with_name("papers.toml").read_text())
RECORDS = Path(__file__).with_name("paper_runs")
TITLES = (
    {name: method.title for name, method in METHODS.items()}
    | {f"mode-{mode}": f"GAP with mode {mode}" for mode in (2, 3, 4)}
    | {"maml-one-step": "MAML with one step", "layer-rates": "One rate for each layer"}
    | {"reptile-wc": "Weight clustering at 0.1", "strong-wc": "Weight clustering at 1"}
)


def records(experiment: str) -> dict[tuple[str, int], dict[str, Any]]:
    """The latest record of each run and seed."""
    file = RECORDS / f"{experiment}.jsonl"
    rows = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return {(row["run"], row["seed"]): row for row in rows}


def seeds_of(experiment: str, run: str) -> list[dict[str, Any]]:
    return [record for (name, _), record in sorted(records(experiment).items()) if name == run]


def runs_of(experiment: str) -> list[str]:
    return [run for run in PLAN[experiment]["runs"] if seeds_of(experiment, run)]


def scores(experiment: str, run: str, test: str = "test") -> np.ndarray:
    """(seeds, tasks), for the seeds that have this test."""
    return np.array([record["scores"][test] for record in seeds_of(experiment, run) if test in record["scores"]])


def published(experiment: str) -> dict[str, list[float]]:
    """Each method's figures in the rows of published.csv whose experiment begins with these words."""
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["experiment"].startswith(experiment)]
    return {row["method"]: [float(value) for value in row["published_value"].split("/")] for row in rows}
