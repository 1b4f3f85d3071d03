"""`fewstep compare`: train methods × seeds, and score them all on the same test tasks."""

import contextlib
import glob
import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewstep.analysis.comparison import CLOCKS, Comparison, Entry, Floats
from fewstep.data.seen import LeftOut
from fewstep.data.stream import SPLITS
from fewstep.errors import DivergenceError, FewstepError
from fewstep.experiments.assembly import build_learner
from fewstep.experiments.comparable import check_same_inputs, check_same_training
from fewstep.experiments.config import Config
from fewstep.experiments.datasets import Data, load_data
from fewstep.experiments.in_progress import OnStep
from fewstep.experiments.leaks import caveats_of
from fewstep.experiments.memory import check_memory
from fewstep.experiments.methods import check_fine_tuner
from fewstep.experiments.policies.environment import tasks_of
from fewstep.experiments.policies.training import build_policy_trainer, last_step, train_policy
from fewstep.experiments.resolving import resolve, warn_of_idle_settings
from fewstep.experiments.runs import (
    CONFIG,
    REPORT,
    Run,
    check_report_path,
    check_target,
    earlier_config,
    open_run,
    origin_of,
)
from fewstep.experiments.scoring import OWN, test_scores
from fewstep.experiments.train import prepare, train
from fewstep.files import first_bytes, is_bookkeeping, is_foreign, sole_writer, write_whole
from fewstep.models.hub import read_backbone
from fewstep.report.comparison import comparison_page
from fewstep.rl.evaluation import scored
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.evaluation import TaskScores

log = logging.getLogger("fewstep")

RESULTS = "comparison.json"
MAX_RUNS = 1000

Watch = Callable[[Config, Path], contextlib.AbstractContextManager[OnStep]]

_DIVERGED = "%s diverged, and the others go on. %s"


class _Tested(NamedTuple):
    scores: TaskScores
    caveats: Sequence[str]
    left_out: LeftOut | None = None
    returns: Floats | None = None  # of a policy: by number of adaptation steps, and task


_TrainAndScore = Callable[[Config, Path, OnStep], _Tested]


def plan(
    recipe: str | None, flags: Mapping[str, Any], methods: Sequence[str], seeds: Sequence[int], folder: Path
) -> dict[str, list[Config]]:
    """For each method, a configuration per seed."""
    if len(methods) * len(seeds) > MAX_RUNS:
        raise FewstepError(f"That makes {len(methods) * len(seeds):,} runs, and the limit is {MAX_RUNS:,}.")
    begun = (earlier_config(run) for method in methods for run in sorted(folder.glob(f"{glob.escape(method)}-seed*")))
    earlier = next(filter(None, begun), None)  # new seeds and methods take the defaults that the others began with
    configs = [
        resolve(recipe, {**flags, "method": method}, quiet=index > 0, earlier=earlier)
        for index, method in enumerate(methods)
    ]
    _refuse_repeats("--methods", [config.method for config in configs])
    _refuse_repeats("--seeds", seeds)
    warn_of_idle_settings(configs, flags)
    for config in configs:
        check_memory(config)
    return {config.method: [config.updated({"seed": seed}) for seed in seeds] for config in configs}


def compare(planned: Mapping[str, Sequence[Config]], folder: Path, fine_tuner: str | None, watch: Watch) -> Comparison:
    """Make the runs that are missing or unfinished, seed by seed. Nothing is trained until all checks pass."""
    configs = [config for of_seed in zip(*planned.values(), strict=True) for config in of_seed]
    first = configs[0]
    fine_tuner = fine_tuner and check_fine_tuner(fine_tuner, first.regression)
    _check_folder(folder)
    begun = {config: run for config in configs if (run := check_target(_place(folder, config), config))}
    check_same_training({_place(folder, config): config for config in configs}, begun)
    check_same_inputs(list(begun.values()))
    if first.reinforcement:
        train_and_score = _of_policies(planned, fine_tuner)
    else:
        train_and_score = _of_models(configs, folder, begun, fine_tuner)

    scores: dict[Config, _Tested] = {}
    with sole_writer(folder):
        for config in sorted(configs, key=lambda config: config not in begun):  # these refuse other data at once
            with watch(config, _place(folder, config)) as on_step:
                scores[config] = train_and_score(config, _place(folder, config), on_step)
        comparison = Comparison(
            metric=scores[first].scores.metric,
            seeds=[config.seed for config in planned[first.method]],
            entries=[_entry(folder, of_method, scores) for of_method in planned.values()],
            conditions=_conditions(first, fine_tuner, list(scores.values())),
            normalizations={method: scores[of_method[0]].scores.normalization for method, of_method in planned.items()},
        )
        settings = {method: of_method[0].in_effect() for method, of_method in planned.items()}
        page = comparison_page(f"Methods compared on {first.task_name}", comparison, settings)
        write_whole(folder / RESULTS, (json.dumps(finite_or_null(comparison.record()), indent=2) + "\n").encode())
        write_whole(folder / REPORT, page.encode(errors="replace"))
    return comparison


def _of_models(
    configs: Sequence[Config], folder: Path, begun: Mapping[Config, Run], fine_tuner: str | None
) -> _TrainAndScore:
    loaded = _shared_data(configs[0], next(iter(begun.values()), None))
    new = {config.method: config for config in configs if config not in begun}
    tested, origins = set(), {run.origin for run in begun.values()}
    for config in (*begun, *new.values()):  # in this order, since a run that exists gives the others its split
        whole, _, data = prepare(config, _place(folder, config), replace(loaded, config=config))
        tested.add(data.tested_on())
        origins.add(None if config in begun else origin_of(whole))
        for split in SPLITS:
            data.tasks(split)
        build_learner(config, data.layout)
    if len(tested) > 1 or len(origins - {None}) > 1:
        what = "have the same test tasks" if len(tested) > 1 else "start from the same weights"
        raise FewstepError(f"The runs in {folder} would not all {what}. Choose another --out, to train them alike.")

    def train_and_score(config: Config, place: Path, on_step: OnStep) -> _Tested:
        whole, way = replace(loaded, config=config), fine_tuner or OWN
        data = prepare(config, place, whole).unseen
        try:
            train(config, place, on_step, whole)
        except DivergenceError as error:
            log.warning(_DIVERGED, place, error)
            metric = "mse" if config.regression else "accuracy"
            scores = TaskScores(metric, [math.nan] * config.test_episodes, config.normalization)
        else:
            run = open_run(place)
            scores = test_scores(run, run.learner("best", config.device)[0], data, [way])[way]
        scores = replace(scores, values=data.independent(scores.values))
        return _Tested(scores, caveats_of(open_run(place), data), data.left_out.get("test"))

    return train_and_score


def _shared_data(config: Config, existing: Run | None) -> Data:
    """No method's defaults change how the data is read. New runs read it as those that exist do."""
    if existing is None:
        return load_data(config)
    layout = existing.layout()
    if layout.backbone is not None:  # that run has trained its own copy of the weights
        weights = read_backbone(config.backbone, config.image_size).weights
        layout = replace(layout, backbone=replace(layout.backbone, weights=weights))
    return load_data(config, layout)


def _of_policies(planned: Mapping[str, Sequence[Config]], fine_tuner: str | None) -> _TrainAndScore:
    if fine_tuner:
        raise FewstepError("A policy adapts by its own steps. Leave out --fine-tuner.")
    for config, *_ in planned.values():
        with tasks_of(config, config.env) as tasks:
            build_policy_trainer(config, tasks)

    def train_and_score(config: Config, place: Path, on_step: OnStep) -> _Tested:
        try:
            returns = train_policy(config, place, on_step).returns
        except DivergenceError as error:
            log.warning(_DIVERGED, place, error)
            returns = np.full((last_step(config) + 1, config.test_episodes), math.nan)
        return _Tested(scored(returns[config.test_steps]), open_run(place).caveats(), returns=returns)

    return train_and_score


def _place(folder: Path, config: Config) -> Path:
    return folder / f"{config.method}-seed{config.seed}"


def _refuse_repeats(flag: str, values: Sequence[object]) -> None:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise FewstepError(f"{flag} has {repeated[0]} twice. Give each once.")


def _check_folder(folder: Path) -> None:
    if (folder / CONFIG).exists():
        raise FewstepError(f"{folder} is a run, not a comparison. Choose another --out.")
    if (folder / RESULTS).exists():
        taken = is_foreign(folder / RESULTS, lambda path: b'"counts_seeds": ' in first_bytes(path, 100_000))
    else:
        files = [path for path in folder.glob("*") if path.is_file()]
        taken = folder.is_file() or not all(map(is_bookkeeping, files))
    if taken:
        raise FewstepError(f"{folder} exists and is not a comparison. Choose a new or empty folder with --out.")
    check_report_path(folder / REPORT)


def _entry(folder: Path, configs: Sequence[Config], scores: Mapping[Config, _Tested]) -> Entry:
    histories = [open_run(_place(folder, config)).history() for config in configs]
    validated = [{row["iteration"]: row for row in history if "validation" in row} for history in histories]
    shared = sorted(set(validated[0]).intersection(*validated))  # a run that was extended has one more

    def table(value: Callable[[dict[str, Any]], Any]) -> Any:
        """Not finite if a run diverged before its first validation."""
        return _floats([value(rows[iteration]) for iteration in shared] or [None] for rows in validated)

    return Entry(
        configs[0].method,
        scores=_floats(scores[config].scores.values for config in configs),
        validation=table(lambda row: row["validation"]["mean"]),
        clocks={clock: table(lambda row: row.get(clock, row["seconds"])) for clock in CLOCKS},  # noqa: B023
        returns=np.array([scores[config].returns for config in configs]) if configs[0].reinforcement else None,
    )


def _floats(rows: Iterable[Sequence[float | None]]) -> Any:
    return np.array(list(rows), dtype=float)


def _conditions(config: Config, fine_tuner: str | None, tested: Sequence[_Tested]) -> dict[str, Any]:
    caveat = " ".join(dict.fromkeys(sentence for each in tested for sentence in each.caveats))
    varying = dict.fromkeys(("ways", "shots", "queries")) if config.varying or config.reinforcement else {}
    policy = {"steps": config.test_steps, "rollouts": config.rollouts} if config.reinforcement else {}
    return {
        "dataset": config.dataset,
        "ways": config.episode_ways,
        "shots": config.shots,
        "queries": config.test_queries,
        "episodes": config.test_episodes,
        "fine_tuner": fine_tuner,
        **varying,
        **policy,
        **({"left_out": left_out.record()} if (left_out := tested[0].left_out) else {}),
        **({"caveat": caveat} if caveat else {}),
    }
