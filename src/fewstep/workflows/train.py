"""`fewstep train`: from a configuration to a finished run folder."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path

import torch

from fewstep.data.stream import SPLITS
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import DivergenceError
from fewstep.files import sole_writer, write_whole
from fewstep.report.page import render
from fewstep.training import checkpoints
from fewstep.training.evaluation import Score, evaluate_steps
from fewstep.workflows.assembly import Data, build_trainer, load_data
from fewstep.workflows.config import Config
from fewstep.workflows.evaluate import Result
from fewstep.workflows.runs import REPORT, Run, begin_run, check_target

OnStep = Callable[[int, float, Score | None], object]

_TITLES = {
    "maml": "MAML",
    "gap": "GAP",
    "approx-gap": "Approximate GAP",
    "sinusoid": "sinusoids",
    "omniglot": "Omniglot",
    "images": "images",
}


def train(config: Config, folder: Path, on_step: OnStep) -> Result:
    """Train or resume, then test the best checkpoint and write the report. Nothing is written until all checks pass."""
    check_target(folder, config)
    keep_freed_memory()
    data = load_data(config)
    tasks = {split: data.tasks(split) for split in SPLITS}
    trainer = build_trainer(config, tasks["train"])
    with sole_writer(folder):
        run = begin_run(folder, data)

        def after_step(iteration: int, loss: float, score: Score | None) -> None:
            nonlocal run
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
        return _conclude(run, data)


def _conclude(run: Run, data: Data) -> Result:
    config = run.config
    learner, iteration = run.learner("best")
    learner.to(config.device)
    steps = sorted({*range(min(config.test_steps, 10) + 1), *range(0, config.test_steps, 10), config.test_steps})
    scores = evaluate_steps(learner, itertools.islice(data.tasks("test"), config.test_episodes), steps)
    result = Result(scores[-1], config, "test", iteration, run.engine)
    dense = dataclasses.replace(config, test_queries=300) if data.images is None else config
    page = render(
        title=f"{_TITLES[config.method]} on {_TITLES[config.dataset]}",
        result=result.record(),
        settings=dataclasses.asdict(config),
        history=[json.loads(line) for line in (run.folder / checkpoints.METRICS).read_bytes().splitlines()],
        scores=dict(zip(steps, scores, strict=True)),
        learner=learner.cpu(),
        examples=list(itertools.islice(Data(dense, data.images).tasks("test"), 3)),
    )
    write_whole(run.folder / REPORT, page.encode(errors="replace"))
    if not math.isfinite(result.score.mean):
        raise DivergenceError(
            f"Training ended, but adapting for {config.test_steps} steps diverges on test tasks. "
            f"Try `fewstep evaluate {run.folder} --steps {min(config.steps, config.test_steps // 2)}`, "
            "or a new run with a lower --inner-lr or --lr."
        )
    return result
