"""`fewstep train`: from a configuration to a finished run folder."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewstep.data.seen import Seen, seen_in
from fewstep.data.stream import SPLITS
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import DivergenceError
from fewstep.experiments.agreeing import check_same_job
from fewstep.experiments.assembly import build_trainer
from fewstep.experiments.config import Config
from fewstep.experiments.costs import estimated_seconds
from fewstep.experiments.datasets import Data, load_data
from fewstep.experiments.in_progress import OnStep, RunInProgress
from fewstep.experiments.leaks import distinct, find_overlap, has_record, leave_out, seen_by, write_record
from fewstep.experiments.policies.training import policy_seconds, train_policy
from fewstep.experiments.reporting import test_result, write_report
from fewstep.experiments.result import Result
from fewstep.experiments.runs import REPORT, Run, check_target, iterations_made, keep_split
from fewstep.experiments.scoring import OWN, test_scores
from fewstep.experiments.starting import read_start
from fewstep.files import sole_writer
from fewstep.learners.base import Learner
from fewstep.models.blueprint import Start
from fewstep.training.distributed.joining import align, claim_gpu
from fewstep.training.distributed.team import ALONE, Team
from fewstep.training.evaluation import TaskScores

log = logging.getLogger("fewstep")


def train(
    config: Config,
    folder: Path,
    on_step: OnStep,
    data: Data | None = None,
    team: Team = ALONE,
    on_estimate: Callable[[float], object] | None = None,
) -> Result:
    """Train or resume, then test the best checkpoint and write the report. Nothing is written until all checks pass.

    Only the team's first process opens the folder, and calls `on_step`. `on_estimate` is told the seconds that the
    rest should take, before training starts.
    """
    if config.reinforcement:
        return train_policy(config, folder, on_step, team, on_estimate)
    claim_gpu(team, config.device)
    keep_freed_memory()
    whole, seen, data = prepare(config, folder, data, team)
    if (left_out := data.left_out.get("val")) and team.leads:  # the result tells the test's
        log.warning("%s", left_out)
    tasks = {split: data.tasks(split) for split in SPLITS}
    check_same_job(team, data)
    trainer = build_trainer(config, tasks["train"], data.layout, distributed=team.size > 1)
    trainer.checks_identity = False  # the run's settings and its record of the data stand for that
    if on_estimate is not None:
        team.from_leader(lambda: _estimate(folder, data, team.size, on_estimate))
    with sole_writer(folder) if team.leads else contextlib.nullcontext():
        progress = RunInProgress(folder, whole, team, lambda: trainer.engine, on_step)
        if seen is not None:
            progress.run = team.from_leader(lambda: write_record(progress.run, seen))
        torch.manual_seed(config.seed)
        try:
            trainer.fit(
                config.iterations,
                validation=tasks["val"],
                validate_every=config.validate_every,
                validation_episodes=config.validation_episodes,
                validation_steps=config.test_steps,
                out=folder,
                callback=progress.after_step if team.leads else None,
            )
        except DivergenceError as error:
            if not team.leads:
                raise
            raise DivergenceError(
                f"{error} The flags are --inner-lr, --lr and --clip, with a new --out. {progress.kept()}"
            ) from None
        run = progress.run
        learner, best = run.learner("best", config.device) if team.leads else (trainer.learner, 0)
        align(team, learner)
        scores = test_scores(run, learner, data, [OWN], team)[OWN]
        return team.from_leader(lambda: _conclude(run, learner, best, data, scores, progress.trained))


def estimate(config: Config) -> float:
    """The seconds that a new run would take."""
    return policy_seconds(config) if config.reinforcement else estimated_seconds(load_data(config))


class Prepared(NamedTuple):
    whole: Data  # with the weights that training starts from, and the split that a resumed run has kept
    seen: list[Seen] | None  # what to record, unless the record stays as it is
    unseen: Data  # whose validation and test tasks hold nothing that the model has seen


def prepare(config: Config, folder: Path, loaded: Data | None = None, team: Team = ALONE) -> Prepared:
    """The data for the run in `folder`, which may be new. `loaded` saves reading it again. Nothing is written."""
    layout = team.from_leader(lambda: resumed.layout() if (resumed := check_target(folder, config)) else None)
    data = loaded if loaded and (layout is None or layout.resize == loaded.resize) else load_data(config, layout)

    def read() -> tuple[Start | None, list[Seen], bool, bool, Any]:
        if resumed := check_target(folder, config):
            keep_split(resumed, data)
            start, seen = resumed.start(), seen_by(resumed)
        else:
            start, seen = read_start(data) if config.init else (None, [])
        return start, seen, not resumed, not resumed or has_record(resumed), data.groups and data.groups.split

    start, seen, new, leaves_out, split = team.from_leader(read)
    whole = dataclasses.replace(data, start=start)
    if data.groups is None:
        return Prepared(whole, seen if new else None, whole)
    data.groups.split = split
    if leaves_out:  # a mixture can resume with some other images, since it is known by each class's first
        recorded, seen = seen, distinct([*seen, *seen_in(data.groups)])
        new = new or len(seen) > len(recorded)
    found = [find_overlap(whole, "val", seen), find_overlap(whole, "test", seen)]
    unseen = leave_out(whole, found) if leaves_out else dataclasses.replace(whole, kept_in={"test": found[1]})
    return Prepared(whole, seen if new else None, unseen)


def _estimate(folder: Path, data: Data, processes: int, tell: Callable[[float], object]) -> None:
    if (done := iterations_made(folder)) < data.config.iterations:
        log.info("Timing an iteration, for an estimate.")
        with contextlib.suppress(DivergenceError):  # training will say so, with the remedy
            tell(estimated_seconds(data, done) / min(processes, data.config.batch_size))


def _conclude(run: Run, learner: Learner, iteration: int, data: Data, scores: TaskScores, trained: bool) -> Result:
    config = run.config
    result = test_result(run, learner, iteration, data, scores)
    if trained or not (run.folder / REPORT).exists():
        write_report(run.folder / REPORT, run, learner, data, result)
    if not math.isfinite(result.score.mean):
        raise DivergenceError(
            f"Training ended, but adapting for {config.test_steps} steps diverges on test tasks. "
            f"Try `fewstep evaluate {run.folder} --steps {min(config.steps, config.test_steps // 2)}`, "
            "or a new run with a lower --inner-lr or --lr."
        )
    return result
