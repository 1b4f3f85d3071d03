"""Training a table's Gaussian process, which takes seconds and so is not resumed but done again.

The prior is fitted twice. The run's checkpoints hold the one that was fitted to the training groups, which validation
and tests use. `FINAL` holds one that was fitted to all groups, which `adapt` uses, with its own schema and with its
cross-validated errors by the number of known rows.
"""

import dataclasses
import itertools
import json
import time
from typing import Any, NamedTuple

import torch

from fewstep.data.tables.schema import Schema
from fewstep.data.tables.table_set import TableSet
from fewstep.errors import FewstepError, option
from fewstep.experiments.build import build_learner
from fewstep.experiments.data import Data
from fewstep.experiments.resuming import OnStep
from fewstep.experiments.run import Run, iterations_made
from fewstep.files import write_whole
from fewstep.heads.gaussian_process.ensemble import Ensemble
from fewstep.inputs.tables.kind import Tables
from fewstep.inputs.tables.prior import grouped_rows, new_ensemble
from fewstep.learners.prior_learner import PriorLearner
from fewstep.training import checkpoints
from fewstep.training.checkpoints import BEST, LATEST, METRICS
from fewstep.training.evaluation import evaluate
from fewstep.training.loop import History
from fewstep.training.priors.fitting import Fitting

FINAL = "final.safetensors"
FEWEST_GROUPS = 5
_KNOWN_ROWS = (0, 1, 2, 3, 5, 10, 20, 50, 100)
_TIMED_ITERATIONS = 10


class FinalPrior(NamedTuple):
    schema: Schema
    ensemble: Ensemble
    held_out: list[dict[str, Any]]


def check_enough(data: Data) -> None:
    assert data.groups is not None
    if (count := len(data.groups.rows)) < FEWEST_GROUPS:
        raise FewstepError(
            f"There are {count} tasks. Learning how tasks differ, and testing that, takes at least {FEWEST_GROUPS}, "
            f"and works well from about 20. Add tasks, or set {option('method')} to ridge, which has no intervals."
        )


def train_prior(run: Run, data: Data, on_step: OnStep) -> None:
    """Fit both priors and write the checkpoints, unless the run has them."""
    training, folder = run.config.training, run.folder
    if iterations_made(folder) < training.iterations or not (folder / FINAL).exists():
        _fit_both(run, data, on_step)
    elif (folder / METRICS).exists():
        return
    rows = checkpoints.load(folder / LATEST).state["history"]["rows"]
    write_whole(folder / METRICS, "".join(json.dumps(row) + "\n" for row in rows).encode())


def read_final(run: Run) -> FinalPrior:
    if not (run.folder / FINAL).exists():
        raise FewstepError(f"{run.folder / FINAL} is missing. Train the run again with the same settings to write it.")
    saved = checkpoints.load(run.folder / FINAL)
    try:
        ensemble = Ensemble.from_tensors(saved.tensors["ensemble"])
        return FinalPrior(Schema.from_record(saved.state["schema"]), ensemble, saved.state["held_out"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise FewstepError(f"{saved.path} is damaged ({error}). Restore a copy.") from error


def estimated_seconds(data: Data) -> float:
    """A rough time for both fits, from one short one."""
    table = data.groups
    assert isinstance(table, TableSet)
    rows, times = grouped_rows(table, list(table.rows)), [time.perf_counter()]
    fitting = Fitting(new_ensemble(table.schema), rows, data.config.inputs.shots, 0)
    fitting.run(_TIMED_ITERATIONS, lambda *_: times.append(time.perf_counter()))
    quickest = min(later - earlier for earlier, later in itertools.pairwise(times))
    return 2 * (time.perf_counter() - times[0] + quickest * data.config.training.iterations)


def _fit_both(run: Run, data: Data, on_step: OnStep) -> None:
    config, training, folder, history = run.config, run.config.training, run.folder, History()
    learner, table, inputs = build_learner(config, data.layout), data.groups, config.inputs
    assert isinstance(learner, PriorLearner) and isinstance(table, TableSet) and isinstance(inputs, Tables)

    def save(name: str, iteration: int, **state: Any) -> None:
        write_whole(
            folder / name, checkpoints.encode({"learner": learner.state_dict()}, {"iteration": iteration, **state})
        )

    def note(step: int, loss: float) -> None:
        history.add_step(loss, {}, 0, 0)
        if step < training.iterations:
            on_step(step, loss, None)

    if not (folder / LATEST).exists():  # a folder with a best checkpoint and no latest one counts as damaged
        save(LATEST, 0, history=dataclasses.asdict(history))
    started = time.perf_counter(), time.process_time()
    fitting = Fitting(learner.head.ensemble, grouped_rows(table, table.split["train"]), inputs.shots, training.seed)
    fitting.run(training.iterations, note)
    history.seconds = history.training_seconds = time.perf_counter() - started[0]
    history.cpu_seconds = time.process_time() - started[1]
    score = evaluate(learner, data.tasks("val"), episodes=training.validation_episodes)
    history.add_row(training.iterations, "loss", score)
    on_step(training.iterations, history.last, score)
    final = _fit_final(inputs, data)
    state = {"schema": dataclasses.asdict(final.schema), "held_out": final.held_out}
    save(BEST, training.iterations)
    write_whole(folder / FINAL, checkpoints.encode({"ensemble": final.ensemble.state_dict()}, state))
    save(LATEST, training.iterations, history=dataclasses.asdict(history))


def _fit_final(inputs: Tables, data: Data) -> FinalPrior:
    """Fit to all groups but copies of others, which would flatter the cross-validation."""
    table, training = inputs.open_whole(), data.config.training
    copies = {name for left_out in data.left_out.values() for name in left_out.groups}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(training.seed)
        ensemble = new_ensemble(table.schema)
    rows = grouped_rows(table, [name for name in table.rows if name not in copies])
    fitting = Fitting(ensemble, rows, inputs.shots, training.seed)
    fitting.run(training.iterations)
    held_out = [
        {"rows": known, "in_order": in_order, **scores}
        for in_order in ((True,) if table.schema.time else (False, True))
        for known in sorted({*_KNOWN_ROWS, min(inputs.shots, _KNOWN_ROWS[-1])})
        if (scores := fitting.scores(known, in_order))
    ]
    for row in held_out:
        if table.schema.target_scale is not None:
            row["mse"] *= table.schema.target_scale**2
    return FinalPrior(table.schema, ensemble.pruned(), held_out)
