"""`fewstep train`: from a configuration to a finished run folder."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fewstep.data.stream import SPLITS
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import DivergenceError
from fewstep.files import sole_writer
from fewstep.learners.base import Learner
from fewstep.models.blueprint import Start
from fewstep.training.distributed.joining import align, claim_card
from fewstep.training.distributed.team import ALONE, Team
from fewstep.training.evaluation import TaskScores
from fewstep.workflows.agreeing import check_same_job
from fewstep.workflows.assembly import build_trainer
from fewstep.workflows.config import Config
from fewstep.workflows.costs import estimated_seconds
from fewstep.workflows.datasets import Data, load_data
from fewstep.workflows.in_progress import OnStep, RunInProgress
from fewstep.workflows.policies.training import policy_seconds, train_policy
from fewstep.workflows.reporting import test_result, write_report
from fewstep.workflows.result import Result
from fewstep.workflows.runs import REPORT, Run, check_target, iterations_made, keep_split
from fewstep.workflows.scoring import OWN, test_scores
from fewstep.workflows.starting import read_start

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
    layout = team.from_leader(lambda: resumed.layout() if (resumed := check_target(folder, config)) else None)
    claim_card(team, config.device)
    keep_freed_memory()
    data = _started(data or load_data(config, layout), folder, team)
    tasks = {split: data.tasks(split) for split in SPLITS}
    check_same_job(team, data)
    trainer = build_trainer(config, tasks["train"], data.layout, distributed=team.size > 1)
    if on_estimate is not None:
        team.from_leader(lambda: _estimate(folder, data, team.size, on_estimate))
    with sole_writer(folder) if team.leads else contextlib.nullcontext():
        progress = RunInProgress(folder, data, team, lambda: trainer.engine, on_step)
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


def _started(data: Data, folder: Path, team: Team) -> Data:
    """With the weights that training starts from, and the split that a resumed run has kept."""

    def read() -> tuple[Start | None, Any]:
        if resumed := check_target(folder, data.config):
            keep_split(resumed, data)
        start = (resumed.start() if resumed else read_start(data)) if data.config.init else None
        return start, None if data.groups is None else data.groups.split

    start, split = team.from_leader(read)
    if data.groups is not None:
        data.groups.split = split
    return dataclasses.replace(data, start=start)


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
