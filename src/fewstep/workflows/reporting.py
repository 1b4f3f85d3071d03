"""Gathering what a run's report shows."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from fewstep.files import write_whole
from fewstep.learners.base import Learner
from fewstep.learners.stepping import SteppingLearner
from fewstep.report.page import Section
from fewstep.report.run_page import run_page
from fewstep.training.evaluation import Score, score_steps
from fewstep.workflows.assembly import Data
from fewstep.workflows.evaluate import Result
from fewstep.workflows.methods import METHODS
from fewstep.workflows.runs import Run
from fewstep.workflows.scoring import test_tasks

CURVE_TASKS = 100
DATASETS = {
    "sinusoid": "sinusoids",
    "omniglot": "Omniglot",
    "cifar-fs": "CIFAR-FS",
    "fc100": "FC100",
    "images": "images",
}


def write_report(
    path: Path, run: Run, learner: Learner, data: Data, result: Result, more: Sequence[Section] = ()
) -> None:
    config = run.config
    dense = Data(dataclasses.replace(config, test_queries=300), None) if data.images is None else data
    page = run_page(
        title=f"{METHODS[config.method].title} on {DATASETS[config.dataset]}",
        score=result.score,
        result=result.record(),
        settings=config.in_effect(),
        history=run.history(),
        by_steps=_by_steps(learner, data, config.test_steps),
        learner=learner.cpu(),
        examples=list(test_tasks(dense, 3)),
        more=more,
    )
    write_whole(path, page.encode(errors="replace"))


def _by_steps(learner: Learner, data: Data, most: int) -> dict[int, Score]:
    if not isinstance(learner, SteppingLearner):
        return {}
    steps = sorted({*range(min(most, 5) + 1), *range(0, most, max(5, most // 10)), most})
    scores = score_steps(learner, test_tasks(data, CURVE_TASKS), steps)
    return {count: each.summary() for count, each in zip(steps, scores, strict=True)}
