"""`fewstep compare`: train methods × seeds, and score them all on the same test tasks."""

import contextlib
import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fewstep.analysis.comparison import CLOCKS, Comparison, Entry
from fewstep.data.stream import SPLITS
from fewstep.errors import DivergenceError, FewstepError
from fewstep.files import LOCK, PARTIAL, sole_writer, write_whole
from fewstep.report.comparison import comparison_page
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.evaluation import TaskScores
from fewstep.workflows.assembly import build_learner
from fewstep.workflows.config import Config
from fewstep.workflows.datasets import Data, load_data
from fewstep.workflows.methods import check_fine_tuner
from fewstep.workflows.reporting import DATASETS
from fewstep.workflows.resolving import resolve, warn_of_idle_settings
from fewstep.workflows.runs import CONFIG, REPORT, check_target, open_run
from fewstep.workflows.scoring import OWN, test_scores
from fewstep.workflows.train import OnStep, train

log = logging.getLogger("fewstep")

RESULTS = "comparison.json"
MAX_RUNS = 1000

Watch = Callable[[Config, Path], contextlib.AbstractContextManager[OnStep]]


def plan(
    recipe: str | None, flags: Mapping[str, Any], methods: Sequence[str], seeds: Sequence[int]
) -> dict[str, list[Config]]:
    """For each method, a configuration per seed."""
    if len(methods) * len(seeds) > MAX_RUNS:
        raise FewstepError(f"That makes {len(methods) * len(seeds):,} runs, and the limit is {MAX_RUNS:,}.")
    configs = [resolve(recipe, {**flags, "method": method}, quiet=index > 0) for index, method in enumerate(methods)]
    _refuse_repeats("--methods", [config.method for config in configs])
    _refuse_repeats("--seeds", seeds)
    warn_of_idle_settings(configs, flags)
    return {config.method: [config.updated({"seed": seed}) for seed in seeds] for config in configs}


def compare(planned: Mapping[str, Sequence[Config]], folder: Path, fine_tuner: str | None, watch: Watch) -> Comparison:
    """Make the runs that are missing or unfinished, seed by seed. Nothing is trained until all checks pass."""
    configs = [config for of_seed in zip(*planned.values(), strict=True) for config in of_seed]
    first = configs[0]
    fine_tuner = fine_tuner and check_fine_tuner(fine_tuner, first.regression)
    _check_folder(folder)
    for config in configs:
        check_target(_place(folder, config), config)
    loaded = load_data(first)  # no method's defaults change how the data is read
    for config, *_ in planned.values():
        data = replace(loaded, config=config)
        for split in SPLITS:
            data.tasks(split)
        build_learner(config, data.layout)

    scores: dict[Config, TaskScores] = {}
    with sole_writer(folder):
        for config in configs:
            place, data = _place(folder, config), replace(loaded, config=config)
            with watch(config, place) as on_step:
                each = _train_and_score(place, data, fine_tuner, on_step)
            scores[config] = replace(each, values=data.independent(each.values))
        comparison = Comparison(
            metric=scores[first].metric,
            seeds=[config.seed for config in planned[first.method]],
            entries=[_entry(folder, of_method, scores) for of_method in planned.values()],
            conditions=_conditions(first, fine_tuner, open_run(_place(folder, first)).caveat()),
            normalizations={method: of_method[0].normalization for method, of_method in planned.items()},
        )
        settings = {method: of_method[0].in_effect() for method, of_method in planned.items()}
        page = comparison_page(f"Methods compared on {DATASETS[first.dataset]}", comparison, settings)
        write_whole(folder / RESULTS, (json.dumps(finite_or_null(comparison.record()), indent=2) + "\n").encode())
        write_whole(folder / REPORT, page.encode(errors="replace"))
    return comparison


def _train_and_score(place: Path, data: Data, fine_tuner: str | None, on_step: OnStep) -> TaskScores:
    config = data.config
    try:
        train(config, place, on_step, data)
    except DivergenceError as error:
        log.warning("%s diverged, and the others go on. %s", place, error)
        metric = "mse" if config.regression else "accuracy"
        return TaskScores(metric, [math.nan] * config.test_episodes, config.normalization)
    run = open_run(place)
    return test_scores(run, run.learner("best", config.device)[0], data, [fine_tuner or OWN])[fine_tuner or OWN]


def _place(folder: Path, config: Config) -> Path:
    return folder / f"{config.method}-seed{config.seed}"


def _refuse_repeats(flag: str, values: Sequence[object]) -> None:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise FewstepError(f"{flag} has {repeated[0]} twice. Give each once.")


def _check_folder(folder: Path) -> None:
    if (folder / CONFIG).exists():
        raise FewstepError(f"{folder} is a run, not a comparison. Choose another --out.")
    if folder.exists() and not (folder / RESULTS).exists():
        ours = (LOCK, PARTIAL, ".DS_Store")
        if folder.is_file() or any(file.is_file() and not file.name.endswith(ours) for file in folder.iterdir()):
            raise FewstepError(f"{folder} exists and is not a comparison. Choose a new or empty folder with --out.")


def _entry(folder: Path, configs: Sequence[Config], scores: Mapping[Config, TaskScores]) -> Entry:
    histories = [open_run(_place(folder, config)).history() for config in configs]
    validated = [{row["iteration"]: row for row in history if "validation" in row} for history in histories]
    shared = sorted(set(validated[0]).intersection(*validated))  # a run that was extended has one more

    def table(value: Callable[[dict[str, Any]], Any]) -> Any:
        """Not finite if a run diverged before its first validation."""
        return _floats([value(rows[iteration]) for iteration in shared] or [None] for rows in validated)

    return Entry(
        configs[0].method,
        scores=_floats(scores[config].values for config in configs),
        validation=table(lambda row: row["validation"]["mean"]),
        clocks={clock: table(lambda row: row.get(clock, row["seconds"])) for clock in CLOCKS},  # noqa: B023
    )


def _floats(rows: Iterable[Sequence[float | None]]) -> Any:
    return np.array(list(rows), dtype=float)


def _conditions(config: Config, fine_tuner: str | None, caveat: str | None) -> dict[str, Any]:
    varying = dict.fromkeys(("ways", "shots", "queries")) if config.varying else {}
    return {
        "dataset": config.dataset,
        "ways": config.episode_ways,
        "shots": config.shots,
        "queries": config.test_queries,
        "episodes": config.test_episodes,
        "fine_tuner": fine_tuner,
        **varying,
        **({"caveat": caveat} if caveat else {}),
    }
