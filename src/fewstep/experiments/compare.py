"""Training methods × seeds, and scoring them all on the same test tasks."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewstep.analysis.comparison import CLOCKS, Comparison, Entry
from fewstep.errors import FewstepError, option
from fewstep.experiments.config import Config
from fewstep.experiments.memory import check_memory
from fewstep.experiments.procedure import Compared, procedure_for
from fewstep.experiments.resolve import resolve, warn_of_unused_settings
from fewstep.experiments.resuming import (
    OnStep,
    check_report_path,
    earlier_config,
    run_to_resume,
    stretches,
    superseded_by,
)
from fewstep.experiments.run import CONFIG, REPORT, SPLIT, Run, open_run, write_json
from fewstep.experiments.side_by_side import side_by_side, worker_count
from fewstep.files import first_bytes, is_bookkeeping, is_foreign, sole_writer, write_whole
from fewstep.report.comparison import comparison_page
from fewstep.training.checkpoints import finite_or_null

log = logging.getLogger("fewstep")

RESULTS = "comparison.json"
MAX_RUNS = 1000

Watch = Callable[[Config, Path], contextlib.AbstractContextManager[OnStep]]


def plan(
    recipe: str | None, flags: Mapping[str, Any], methods: Sequence[Any], seeds: Sequence[int], folder: Path
) -> dict[Path, Config]:
    """The configuration of each run by its folder, seed by seed."""
    if not methods or not seeds:
        raise FewstepError(f"Give at least one of {option('method', 'methods')}, and of {option('seed', 'seeds')}.")
    if len(methods) * len(seeds) > MAX_RUNS:
        raise FewstepError(f"That makes {len(methods) * len(seeds):,} runs, and the limit is {MAX_RUNS:,}.")
    # New seeds and methods take the defaults that the others began with.
    earlier = next(filter(None, map(earlier_config, sorted(folder.glob("*-seed*")))), None)
    configs = [
        resolve(recipe, {**flags, "method": method}, quiet=index > 0, earlier=earlier)
        for index, method in enumerate(methods)
    ]
    _refuse_repeats(option("method", "methods"), [config.method.name.lower() for config in configs])
    _refuse_repeats(option("seed", "seeds"), seeds)
    warn_of_unused_settings(configs, flags)
    for config in configs:
        check_memory(config)
    runs = [config.updated({"seed": seed}) for seed in seeds for config in configs]
    return {folder / f"{run.method.name}-seed{run.training.seed}": run for run in runs}


def compare(planned: Mapping[Path, Config], folder: Path, fine_tuner: str | None, watch: Watch) -> Comparison:
    """Make the runs that are missing or unfinished. Nothing is trained until all checks pass."""
    first = next(iter(planned.values()))
    _check_folder(folder)
    begun = {place: run for place, config in planned.items() if (run := run_to_resume(place, config))}
    check_same_training(planned, begun)
    check_same_inputs(list(begun.values()))
    train_and_score = procedure_for(first).prepare_comparison(planned, begun, fine_tuner)
    by_method: dict[str, list[Path]] = {}
    for place, config in planned.items():
        by_method.setdefault(config.method.name, []).append(place)

    tested: dict[Path, Compared] = {}
    order = sorted(planned, key=lambda place: place not in begun)  # these refuse other data at once
    with sole_writer(folder):
        with contextlib.ExitStack() as stack:
            if (workers := worker_count(planned)) > 1:
                log.info("Making %d runs at a time. Their progress is shown one after another.", workers)
                train_and_score = stack.enter_context(side_by_side(planned, list(begun), fine_tuner, order, workers))
            for place in order:
                with watch(planned[place], place) as on_step:
                    tested[place] = train_and_score(planned[place], place, on_step)
        comparison = Comparison(
            metric=next(iter(tested.values())).scores.metric,
            seeds=[planned[place].training.seed for place in by_method[first.method.name]],
            entries=[_entry(name, {place: tested[place] for place in places}) for name, places in by_method.items()],
            conditions=_conditions(first, fine_tuner, list(tested.values())),
            normalizations={name: tested[places[0]].scores.normalization for name, places in by_method.items()},
        )
        settings = {name: planned[places[0]].in_effect() for name, places in by_method.items()}
        page = comparison_page(f"Methods compared on {first.inputs.title}", comparison, settings)
        write_json(folder / RESULTS, finite_or_null(comparison.record()))
        write_whole(folder / REPORT, page.encode(errors="replace"))
    return comparison


def check_same_training(planned: Mapping[Path, Config], begun: Mapping[Path, Run]) -> None:
    """Refuse runs of which only some were resumed with a longer schedule or another precision."""
    changes = {place: superseded_by(run, planned[place]) for place, run in begun.items()}
    for setting in ("iterations", "precision"):
        places = [place for place, config in planned.items() if setting == "precision" or stretches(config)]
        by_history = {tuple(c for c in changes.get(place, ()) if c.setting == setting): place for place in places}
        if len(by_history) > 1:
            history = max(by_history, key=len)
            other = next(place for key, place in by_history.items() if key != history)
            raise FewstepError(
                f"{by_history[history]} and {other} would not be trained alike, since the first began with "
                f"{option(setting)} {history[0].value} and made {history[0].until:,} iterations that way. Give the "
                f"{option(setting)} that they began with, or another {option('out')} to train them all again."
            )


def check_same_inputs(runs: Sequence[Run]) -> None:
    """Refuse runs between which the files that the command names have changed."""
    remedy = f"Choose another {option('out')}, to train them all alike."
    inputs = [
        {
            "their data or its split": run.split() if (run.folder / SPLIT).exists() else None,
            "how they read their inputs": run.layout().preparation,
        }
        for run in runs
    ]
    for run, own in zip(runs, inputs, strict=True):
        if differing := [what for what, value in own.items() if value != inputs[0][what]]:
            raise FewstepError(f"{runs[0].folder} and {run.folder} differ in {differing[0]}. {remedy}")
    if len(origins := {run.origin: run.folder for run in runs if run.origin}) > 1:
        first, second, *_ = origins.values()
        raise FewstepError(f"{first} and {second} started from different weights. {remedy}")


def _refuse_repeats(setting: str, values: Sequence[object]) -> None:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise FewstepError(f"{setting} has {repeated[0]} twice. Give each once.")


def _check_folder(folder: Path) -> None:
    if (folder / CONFIG).exists():
        raise FewstepError(f"{folder} is a run, not a comparison. Choose another {option('out')}.")
    if (folder / RESULTS).exists():
        taken = is_foreign(folder / RESULTS, lambda path: b'"counts_seeds": ' in first_bytes(path, 100_000))
    else:
        files = [path for path in folder.glob("*") if path.is_file()]
        taken = folder.is_file() or not all(map(is_bookkeeping, files))
    if taken:
        raise FewstepError(
            f"{folder} exists and is not a comparison. Choose a new or empty folder with {option('out')}."
        )
    check_report_path(folder / REPORT)


def _entry(method: str, runs: Mapping[Path, Compared]) -> Entry:
    histories, returns = [open_run(place).history() for place in runs], [each.returns for each in runs.values()]
    validated = [{row["iteration"]: row for row in history if "validation" in row} for history in histories]
    shared = sorted(set(validated[0]).intersection(*validated))  # a run that was extended has one more

    def table(value: Callable[[dict[str, Any]], Any]) -> Any:
        """Not finite if a run diverged before its first validation."""
        return _floats([value(rows[iteration]) for iteration in shared] or [None] for rows in validated)

    return Entry(
        method,
        scores=_floats(each.scores.values for each in runs.values()),
        validation=table(lambda row: row["validation"]["mean"]),
        clocks={clock: table(lambda row: row.get(clock, row["seconds"])) for clock in CLOCKS},  # noqa: B023
        returns=None if returns[0] is None else np.array(returns),
    )


def _floats(rows: Iterable[Sequence[float | None]]) -> Any:
    return np.array(list(rows), dtype=float)


def _conditions(config: Config, fine_tuner: str | None, tested: Sequence[Compared]) -> dict[str, Any]:
    caveat = " ".join(dict.fromkeys(sentence for each in tested for sentence in each.caveats))
    return {
        "dataset": config.inputs.dataset,
        **config.inputs.task_record(),
        "episodes": config.training.test_episodes,
        "fine_tuner": fine_tuner and fine_tuner.lower(),
        **({} if tested[0].returns is None else {"steps": config.learner.test_steps}),
        **({"left_out": left_out.record()} if (left_out := tested[0].left_out) else {}),
        **({"caveat": caveat} if caveat else {}),
    }
