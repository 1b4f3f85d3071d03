"""Score settings on validation tasks. Test tasks are never drawn.

    python benchmarks/tune.py GRID RESULTS.jsonl [--data NAME=PATH ...]

Each line of GRID is a recipe and flags of `fewstep train`. NAME is a line's --data, or else its recipe. A line that
any process has claimed is skipped, so several can share a grid. benchmarks/trials.csv has the results.
"""

import argparse
import dataclasses
import hashlib
import json
import shlex
import time
from pathlib import Path

import torch

import fewstep
from fewstep.cli.arguments import parse, settings
from fewstep.engine.allocator import keep_freed_memory
from fewstep.experiments.build import build_trainer
from fewstep.experiments.config import Config
from fewstep.experiments.data import Data, load_data
from fewstep.experiments.initial_weights import read_start
from fewstep.experiments.reinforcement.procedure import build_policy_trainer
from fewstep.experiments.reinforcement.tasks import tasks_of
from fewstep.experiments.resolve import resolve
from fewstep.heads.choices import FINE_TUNERS
from fewstep.rl.evaluation import returns, scored
from fewstep.training.distributed.process_group import SINGLE_PROCESS
from fewstep.training.evaluation import score_heads, take


def policy_trial(config: Config) -> dict[str, object]:
    """The mean validation return after 0 to 3 steps."""
    with tasks_of(config, config["env"]) as tasks:
        trainer, started = build_policy_trainer(config, tasks), time.process_time()
        try:
            rows = trainer.fit(config["iterations"], validate_every=config["iterations"], validation_episodes=2)
        except fewstep.DivergenceError:
            return {"mean": None}
        seconds = round(time.process_time() - started)
        scores = [
            scored(row).summary()
            for row in returns(trainer.agent, "val", config["validation_episodes"], 3, SINGLE_PROCESS)
        ]
    own, backtracks = scores[config["test_steps"]], round(sum(row["backtracks"] for row in rows) / len(rows), 1)
    record = {"cpu_seconds": seconds, "mean": round(own.mean, 2), "ci95": round(own.ci95, 2), "backtracks": backtracks}
    return record | {"by_steps": [round(score.mean, 2) for score in scores]}


def trial(line: str, paths: dict[str, str], loaded: dict[str, Data]) -> dict[str, object]:
    parsed = parse(["train", *shlex.split(line)])
    flags = settings(parsed)
    name = flags.get("data", parsed.recipe)
    config = resolve(parsed.recipe, flags | ({"data": paths[name]} if name in paths else {}))
    if config.inputs.reinforcement:
        return {"line": line, **policy_trial(config)}
    reading = ("data", "backbone", "image_size", "target", "task", "ignore", "categorical", "classify")
    if (key := repr((parsed.recipe, *(config[name] for name in reading)))) not in loaded:
        loaded[key] = load_data(config)
    data = dataclasses.replace(loaded[key], config=config)
    start = read_start(data)[0] if config["init"] else None
    data = dataclasses.replace(data, base_layout=dataclasses.replace(data.base_layout, start=start))
    trainer = build_trainer(config, data.tasks("train"), data.layout)
    torch.manual_seed(config["seed"])
    started = time.process_time()
    try:
        trainer.fit(config["iterations"])
    except fewstep.DivergenceError:
        return {"line": line, "mean": None}
    record = {"line": line, "cpu_seconds": round(time.process_time() - started)}
    tasks = list(take(data.tasks("val"), config["validation_episodes"]))
    score = fewstep.evaluate(trainer.learner, tasks, steps=config["test_steps"])
    record |= {"mean": round(score.mean, 4), "ci95": round(score.ci95, 4)}
    if config.method.family == "classical":
        scores = score_heads(trainer.learner, tasks, [build() for build in FINE_TUNERS.values()])
        record |= {name: round(each.summary().mean, 4) for name, each in zip(FINE_TUNERS, scores, strict=True)}
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grid", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--data", nargs="*", default=[], metavar="NAME=PATH")
    arguments = parser.parse_args()
    paths, loaded = dict(pair.split("=", 1) for pair in arguments.data), {}
    claims = arguments.results.with_suffix(".claims")
    claims.mkdir(exist_ok=True)
    keep_freed_memory()

    def claim(line: str) -> bool:
        try:
            (claims / hashlib.sha256(line.encode()).hexdigest()[:16]).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    # The grid is read again for each trial, so that lines can be added while it runs.
    while line := next((x for x in arguments.grid.read_text().splitlines() if x.split("#")[0] and claim(x)), None):
        record = json.dumps(trial(line, paths, loaded))
        with arguments.results.open("a") as file:
            print(record, file=file)
        print(record, flush=True)


if __name__ == "__main__":
    main()
