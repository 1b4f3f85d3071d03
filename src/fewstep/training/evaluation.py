"""Scoring a learner on held-out tasks."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Literal

import torch

from fewstep.data.episode import Episode
from fewstep.data.loaders import is_endless, read_stream, stream_of, unstacked
from fewstep.data.stream import TaskStream
from fewstep.engine.predictions import predictions
from fewstep.errors import FewstepError, check_choice, check_count
from fewstep.heads.base import Head, check_head
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.learners.fitting import FittingLearner
from fewstep.training.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from fewstep.training.distributed.startup import aligned, join
from fewstep.training.intervals import ci95
from fewstep.training.metrics import (
    HIGHER_IS_BETTER,
    CustomMetric,
    Measured,
    MetricFunction,
    common_metric,
    custom_metric,
    measure,
    measure_head,
)
from fewstep.training.metrics import ScaledMSE as ScaledMSE

DEFAULT_EPISODES = 600


@dataclass(frozen=True, kw_only=True)
class Score:
    """The mean of a metric over tasks.

    Attributes:
        metric: "accuracy" (a fraction), "mse", "return", "loss" for any other loss, or the name of your function.
        mean: the mean over the tasks.
        ci95: half the width of its 95% interval, t·std/√episodes with Student's t. It is NaN for a single task.
        episodes: how many tasks were scored.
        normalization: the learner's BatchNorm mode.
        higher_is_better: the metric's direction. It is None for your own metric, unless you gave it.
        transductive: whether a prediction depended on the task's other queries, through BatchNorm or the inner rule.
    """

    metric: str
    mean: float
    ci95: float
    episodes: int
    normalization: str
    higher_is_better: bool | None = None
    transductive: bool = False

    def __post_init__(self) -> None:
        if self.higher_is_better is None:
            object.__setattr__(self, "higher_is_better", HIGHER_IS_BETTER.get(self.metric))
        if self.normalization == "transductive":
            object.__setattr__(self, "transductive", True)

    def is_better_than(self, mean: float | None) -> bool:
        """Whether this score is finite and beats another mean of the same metric. Any finite score beats None."""
        sign = better_sign(self.metric, self.higher_is_better)
        return math.isfinite(self.mean) and (mean is None or sign * (self.mean - mean) > 0)

    def __str__(self) -> str:
        note = " (transductive)" if self.transductive and self.normalization != "transductive" else ""
        if self.metric == "accuracy":
            return f"accuracy {self.mean:.2%} ± {100 * self.ci95:.2f}{note}"
        return f"{self.metric} {self.mean:.4g} ± {two_digits(self.ci95)}{note}"


def two_digits(value: float) -> str:
    """Format with two significant digits, as 130 and not as 1.3e+02."""
    return f"{float(f'{value:.2g}'):g}"


@dataclass(frozen=True)
class TaskScores:
    """A metric's value on each task."""

    metric: str
    values: list[float]
    normalization: str
    higher_is_better: bool | None = None  # needed only for a metric that is not built in
    transductive: bool = False  # needed only where the inner rule is the cause

    def summary(self) -> Score:
        return Score(
            metric=self.metric,
            mean=torch.tensor(self.values, dtype=torch.float64).mean().item(),
            ci95=ci95(self.values),
            episodes=len(self.values),
            normalization=self.normalization,
            higher_is_better=self.higher_is_better,
            transductive=self.transductive,
        )


def evaluate(
    learner: Learner,
    tasks: Iterable[Episode],
    *,
    episodes: int | None = None,
    steps: int | None = None,
    metric: MetricFunction | None = None,
    higher_is_better: bool | None = None,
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
        metric: a function from one task's query outputs and targets to a number, which is averaged over the tasks.
            By default it is the accuracy where the loss is one for classes, and otherwise the loss.
        higher_is_better: the direction of `metric`, to record in the score.
        fine_tuner: a head to fit to the learner's features, in place of the learner's own adaptation.
        engine: "auto" traces the adaptation where there are enough tasks to pay for it.
        distributed: share the tasks among torchrun's processes. Each gets the score of the first one's learner.

    Examples:
        >>> import fewstep
        >>> def mae(outputs, targets):
        ...     return (outputs - targets).abs().mean()
        >>> learner = fewstep.MAML(fewstep.models.MLP(1, 1), torch.nn.functional.mse_loss)
        >>> score = fewstep.evaluate(learner, fewstep.data.SinusoidTasks("test"), episodes=3, metric=mae)
        >>> score.metric, score.episodes
        ('mae', 3)
    """
    check_choice("engine", engine, ("auto", "plain"))
    custom = custom_metric(metric, higher_is_better)
    processes = join() if distributed else SINGLE_PROCESS
    with processes.synchronized(), aligned(processes, learner):
        share = take_share(processes, tasks, episodes)
        return score_share(processes, learner, share, steps, fine_tuner, fast=engine == "auto", metric=custom).summary()


def take_share(processes: ProcessGroup, tasks: Iterable[Episode], episodes: int | None) -> Iterable[Episode]:
    """Return this process's part of `take`. The tasks are assigned in turn, and a stream builds no others."""
    chosen = take(tasks, episodes)
    if processes.size == 1:
        return chosen
    if isinstance(tasks, TaskStream):
        return map(tasks.task_at, range(processes.rank, episodes or DEFAULT_EPISODES, processes.size))
    return itertools.islice(chosen, processes.rank, None, processes.size)


def score_share(
    processes: ProcessGroup,
    learner: Learner,
    share: Iterable[Episode],
    steps: int | None,
    head: Head | None = None,
    fast: bool = True,
    metric: CustomMetric | None = None,
) -> TaskScores:
    """Score this process's `take_share`, and return the scores of all processes in the order of the tasks."""
    if head is None:
        own = _by_steps(learner, share, [steps], fast, metric)
    else:
        own = _by_heads(learner, share, [head], fast, metric)
    turns = itertools.zip_longest(*processes.gather(own))
    (scores,) = _scores(learner, [task for turn in turns for task in turn if task is not None], head is None)
    return scores if metric is None else replace(scores, higher_is_better=metric.higher_is_better)


def take(tasks: Iterable[Episode], episodes: int | None) -> Iterable[Episode]:
    """Return the first `episodes` tasks. By default that is all of them if they have a length, and otherwise 600."""
    if episodes is not None:
        check_count("episodes", episodes)
    if episodes is None and isinstance(tasks, Sized) and not is_endless(tasks):
        return unstacked(tasks)
    each = unstacked(tasks) if stream_of(tasks) is None else read_stream(tasks)
    return itertools.islice(each, episodes or DEFAULT_EPISODES)


def score_steps(
    learner: Learner, episodes: Iterable[Episode], steps: Sequence[int | None], *, fast: bool = True
) -> list[TaskScores]:
    """Score each number of steps, from one adaptation per task."""
    return _scores(learner, _by_steps(learner, episodes, steps, fast), adapted=True)


def score_heads(
    learner: Learner, episodes: Iterable[Episode], heads: Sequence[Head], *, fast: bool = True
) -> list[TaskScores]:
    """Score each fine-tuner, from one pass through the extractor per task."""
    return _scores(learner, _by_heads(learner, episodes, heads, fast), adapted=False)


def _by_steps(
    learner: Learner,
    episodes: Iterable[Episode],
    steps: Sequence[int | None],
    fast: bool,
    metric: CustomMetric | None = None,
) -> list[list[Measured]]:
    by_head = isinstance(learner, FittingLearner) and not learner.is_overridden("adapt")
    scorer = metric.measure if metric else functools.partial(measure_head if by_head else measure, learner)
    return list(
        predictions(learner, episodes, lambda some, batch: learner.predict_each(some, steps, batch, scorer), fast)
    )


def _by_heads(
    learner: Learner, episodes: Iterable[Episode], heads: Sequence[Head], fast: bool, metric: CustomMetric | None = None
) -> list[list[Measured]]:
    for head in heads:
        check_head(head)
    extractor = learner.feature_extractor()
    scorer = metric.measure if metric else functools.partial(measure_head, learner)

    @torch.no_grad()
    def score_chunk(chunk: Sequence[Episode], batch: Batch) -> list[list[Measured]]:
        features = learner.features_of_each(extractor, [(e.support_x, e.query_x) for e in chunk], batch)
        return [
            [scorer(head(support, episode.support_y, query), episode) for head in heads]
            for (support, query), episode in zip(features, chunk, strict=True)
        ]

    return list(predictions(learner, episodes, score_chunk, fast))


def _scores(learner: Learner, tasks: list[list[Measured]], adapted: bool) -> list[TaskScores]:
    """`adapted` says whether the learner itself adapted, and not a fine-tuner."""
    if not tasks:
        raise FewstepError("There are no tasks to evaluate on. A generator can be used once only: pass a list.")
    columns = [common_metric(list(column)) for column in zip(*tasks, strict=True)]
    transductive = adapted and learner.transductive
    return [TaskScores(*column, learner.normalization, transductive=transductive) for column in columns]


def metric_label(metric: str) -> str:
    """The heading for a metric in a table or on an axis."""
    return {"accuracy": "accuracy, %", "mse": "MSE"}.get(metric, metric)


def better_sign(metric: str, higher_is_better: bool | None = None) -> int:
    """Return 1 if higher is better, and −1 if lower is. The direction is never guessed."""
    if (higher := HIGHER_IS_BETTER.get(metric, higher_is_better)) is None:
        raise FewstepError(f"It is not known which way {metric} is better. Give `higher_is_better` with the metric.")
    return 1 if higher else -1
