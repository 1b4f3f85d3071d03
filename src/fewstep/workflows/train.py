"""`fewstep train`: from a configuration to a finished run folder."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import torch

from fewstep.data.stream import SPLITS
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import DivergenceError
from fewstep.files import sole_writer
from fewstep.training import checkpoints
from fewstep.training.evaluation import Score
from fewstep.workflows.assembly import build_trainer
from fewstep.workflows.config import Config
from fewstep.workflows.datasets import Data, load_data
from fewstep.workflows.evaluate import Result
from fewstep.workflows.reporting import test_result, write_report
from fewstep.workflows.runs import REPORT, Run, begin_run, check_target

OnStep = Callable[[int, float, Score | None], object]


def train(config: Config, folder: Path, on_step: OnStep, data: Data | None = None) -> Result:
    """Train or resume, then test the best checkpoint and write the report. Nothing is written until all checks pass."""
    resumed = check_target(folder, config)
    keep_freed_memory()
    data = data or load_data(config, resumed.layout() if resumed else None)
    tasks = {split: data.tasks(split) for split in SPLITS}
    trainer = build_trainer(config, tasks["train"], data.layout)
    with sole_writer(folder):
        before = check_target(folder, config)
        if before is not None and before.config.test_episodes != config.test_episodes:
            (folder / REPORT).unlink(missing_ok=True)
        run, trained = begin_run(folder, data), False

        def after_step(iteration: int, loss: float, score: Score | None) -> None:
            nonlocal run, trained
            if not trained:  # a report that is there afterwards is of the finished run
                (folder / REPORT).unlink(missing_ok=True)
                trained = True
            if run.engine != trainer.engine:
                run = dataclasses.replace(run, engine=trainer.engine)
                run.save()
            on_step(iteration, loss, score)

        torch.manual_seed(config.seed)
        try:
            trainer.fit(
                config.iterations,
                validation=tasks["val"],
                validate_every=config.validate_every,
                validation_episodes=config.validation_episodes,
                validation_steps=config.test_steps,
                out=folder,
                callback=after_step,
            )
        except DivergenceError as error:
            kept = checkpoints.load(folder / checkpoints.LATEST).state["iteration"]
            raise DivergenceError(
                f"{error} The flags are --inner-lr, --lr and --clip, with a new --out. "
                f"{folder} keeps its last good checkpoint, from iteration {kept}."
            ) from None
        return _conclude(run, data, trained)


def _conclude(run: Run, data: Data, trained: bool) -> Result:
    config = run.config
    learner, iteration = run.learner("best", config.device)
    result = test_result(run, learner, iteration, data)
    if trained or not (run.folder / REPORT).exists():
        write_report(run.folder / REPORT, run, learner, data, result)
    if not math.isfinite(result.score.mean):
        raise DivergenceError(
            f"Training ended, but adapting for {config.test_steps} steps diverges on test tasks. "
            f"Try `fewstep evaluate {run.folder} --steps {min(config.steps, config.test_steps // 2)}`, "
            "or a new run with a lower --inner-lr or --lr."
        )
    return result
