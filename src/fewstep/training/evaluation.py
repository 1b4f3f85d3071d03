"""Scoring a learner on held-out tasks."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Literal

import torch

from fewstep.data.episode import Episode
from fewstep.data.loaders import unstacked
from fewstep.data.stream import TaskStream
from fewstep.engine.predictions import predictions
from fewstep.errors import FewstepError, check_choice, check_count
from fewstep.heads.base import Head, check_head
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.learners.fitting import FittingLearner
from fewstep.training.distributed.joining import aligned, join
from fewstep.training.distributed.team import ALONE, Team
from fewstep.training.metrics import Measured, agreed, measure, measure_head
from fewstep.training.metrics import ScaledMSE as ScaledMSE

DEFAULT_EPISODES = 600


@dataclass(frozen=True, kw_only=True)
class Score:
    """A mean over tasks. `ci95` is 1.96·std/√episodes, and NaN for a single task."""

    metric: str  # "accuracy" as a fraction, "mse", "return", or "loss" for any other loss
    mean: float
    ci95: float
    episodes: int
    normalization: str

    def __str__(self) -> str:
        if self.metric == "accuracy":
            return f"accuracy {self.mean:.2%} ± {100 * self.ci95:.2f}"
        return f"{self.metric} {self.mean:.4g} ± {two_digits(self.ci95)}"


def two_digits(value: float) -> str:
    """130, and not 1.3e+02."""
    return f"{float(f'{value:.2g}'):g}"


@dataclass(frozen=True)
class TaskScores:
    """One value for each task."""

    metric: str
    values: list[float]
    normalization: str

    def summary(self) -> Score:
        values, count = torch.tensor(self.values, dtype=torch.float64), len(self.values)
        ci95 = 1.96 * values.std().item() / math.sqrt(count) if count > 1 else math.nan
        mean = values.mean().item()
        return Score(metric=self.metric, mean=mean, ci95=ci95, episodes=count, normalization=self.normalization)


def evaluate(
    learner: Learner,
    tasks: Iterable[Episode],
    *,
    episodes: int | None = None,
    steps: int | None = None,
    fine_tuner: Head | None = None,
    engine: Literal["auto", "plain"] = "auto",
    distributed: bool = False,
) -> Score:
    """Adapt to each task's support set and score its queries. Nothing about the learner changes.

    Args:
        learner: what to score.
        tasks: held-out episodes.
        episodes: how many to take. By default all of a list, or 600 from a stream.
        steps: adaptation steps, 0 included. By default as many as in training.
        fine_tuner: a head to fit to the learner's features, in place of its own way to adapt.
        engine: "auto" traces the adaptation where there are enough tasks to pay for it.
        distributed: share the tasks among torchrun's processes. Each gets the score of the first one's learner.
    """
    check_choice("engine", engine, ("auto", "plain"))
    team = join() if distributed else ALONE
    with team.together(), aligned(team, learner):
        share = take_share(team, tasks, episodes)
        return score_share(team, learner, share, steps, fine_tuner, fast=engine == "auto").summary()


def take_share(team: Team, tasks: Iterable[Episode], episodes: int | None) -> Iterable[Episode]:
    """This process's part of `take`, which is dealt in turn. Our own streams make no other tasks."""
    chosen = take(tasks, episodes)
    if team.size == 1:
        return chosen
    if isinstance(tasks, TaskStream):
        return map(tasks.task_at, range(team.rank, episodes or DEFAULT_EPISODES, team.size))
    return itertools.islice(chosen, team.rank, None, team.size)


def score_share(
    team: Team,
    learner: Learner,
    share: Iterable[Episode],
    steps: int | None,
    head: Head | None = None,
    fast: bool = True,
) -> TaskScores:
    """Score this process's `take_share`, and give the scores of every process's in the tasks' own order."""
    own = _by_steps(learner, share, [steps], fast) if head is None else _by_heads(learner, share, [head], fast)
    turns = itertools.zip_longest(*team.gather(own))
    return _scores(learner, [task for turn in turns for task in turn if task is not None])[0]


def take(tasks: Iterable[Episode], episodes: int | None) -> Iterable[Episode]:
    if episodes is not None:
        check_count("episodes", episodes)
    if episodes is None and isinstance(tasks, Sized):
        return unstacked(tasks)
    return itertools.islice(unstacked(tasks), episodes or DEFAULT_EPISODES)


def score_steps(
    learner: Learner, episodes: Iterable[Episode], steps: Sequence[int | None], *, fast: bool = True
) -> list[TaskScores]:
    """Scores for each number of steps, from one adaptation per task."""
    return _scores(learner, _by_steps(learner, episodes, steps, fast))


def score_heads(
    learner: Learner, episodes: Iterable[Episode], heads: Sequence[Head], *, fast: bool = True
) -> list[TaskScores]:
    """Scores for each fine-tuner, from one pass through the extractor per task."""
    return _scores(learner, _by_heads(learner, episodes, heads, fast))


def _by_steps(
    learner: Learner, episodes: Iterable[Episode], steps: Sequence[int | None], fast: bool
) -> list[list[Measured]]:
    by_head = isinstance(learner, FittingLearner) and not learner.is_overridden("adapt")
    judge = functools.partial(measure_head if by_head else measure, learner)
    return list(
        predictions(learner, episodes, lambda some, batch: learner.predict_each(some, steps, batch, judge), fast)
    )


def _by_heads(learner: Learner, episodes: Iterable[Episode], heads: Sequence[Head], fast: bool) -> list[list[Measured]]:
    for head in heads:
        check_head(head)
    extractor = learner.feature_extractor()

    @torch.no_grad()
    def judge(chunk: Sequence[Episode], batch: Batch) -> list[list[Measured]]:
        features = learner.features_of_each(extractor, [(e.support_x, e.query_x) for e in chunk], batch)
        return [
            [measure_head(learner, head(support, episode.support_y, query), episode) for head in heads]
            for (support, query), episode in zip(features, chunk, strict=True)
        ]

    return list(predictions(learner, episodes, judge, fast))


def _scores(learner: Learner, tasks: list[list[Measured]]) -> list[TaskScores]:
    if not tasks:
        raise FewstepError("There are no tasks to evaluate on. A generator can be used once only: pass a list.")
    return [TaskScores(*agreed(list(column)), learner.normalization) for column in zip(*tasks, strict=True)]


def metric_label(metric: str) -> str:
    return {"accuracy": "accuracy, %", "mse": "MSE"}.get(metric, metric)


def better_sign(metric: str) -> int:
    """1 where higher is better."""
    return 1 if metric in ("accuracy", "return") else -1


def improves(metric: str, mean: float, best: float | None) -> bool:
    return math.isfinite(mean) and (best is None or better_sign(metric) * (mean - best) > 0)
