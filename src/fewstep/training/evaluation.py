"""Scoring a learner on held-out tasks."""

import itertools
import math
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode
from fewstep.data.stream import TaskStream
from fewstep.engine.predicting import Predict, predictions
from fewstep.errors import FewstepError, check_choice, check_count
from fewstep.heads.base import Head, check_head
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.training.distributed.joining import aligned, join
from fewstep.training.distributed.team import ALONE, Team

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


class ScaledMSE(nn.MSELoss):
    """For targets that were divided by `scale`. Training sees them so, and a score is in their own units."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale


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
        return map(tasks._task, range(team.rank, episodes or DEFAULT_EPISODES, team.size))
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
    remaining = iter(share)
    first = list(itertools.islice(remaining, 1))
    own = []
    if first or team.leads:  # the first process is dealt to first, so if it has none, that is an error
        tasks = itertools.chain(first, remaining)
        own = (
            score_steps(learner, tasks, [steps], fast=fast)
            if head is None
            else score_heads(learner, tasks, [head], fast=fast)
        )
    parts = [part for each in team.gather(own) for part in each]
    turns = itertools.zip_longest(*(part.values for part in parts))
    return replace(parts[0], values=[value for turn in turns for value in turn if value is not None])


def take(tasks: Iterable[Episode], episodes: int | None) -> Iterable[Episode]:
    if episodes is not None:
        check_count("episodes", episodes)
    return (
        tasks
        if episodes is None and isinstance(tasks, Sized)
        else itertools.islice(tasks, episodes or DEFAULT_EPISODES)
    )


def score_steps(
    learner: Learner, episodes: Iterable[Episode], steps: Sequence[int | None], *, fast: bool = True
) -> list[TaskScores]:
    """Scores for each number of steps, from one adaptation per task."""
    return _score(learner, episodes, lambda chunk, batch: learner._predict_each(chunk, steps, batch), fast)


def score_heads(
    learner: Learner, episodes: Iterable[Episode], heads: Sequence[Head], *, fast: bool = True
) -> list[TaskScores]:
    """Scores for each fine-tuner, from one pass through the extractor per task."""
    for head in heads:
        check_head(head)
    extractor = learner._extractor()

    @torch.no_grad()
    def predict(chunk: Sequence[Episode], batch: Batch) -> list[list[Tensor]]:
        features = learner._features_of_each(extractor, [(e.support_x, e.query_x) for e in chunk], batch)
        pairs = zip(features, chunk, strict=True)
        return [[head(support, episode.support_y, query) for head in heads] for (support, query), episode in pairs]

    return _score(learner, episodes, predict, fast)


def _score(learner: Learner, episodes: Iterable[Episode], predict: Predict, fast: bool) -> list[TaskScores]:
    rows = []
    for episode, guesses in predictions(learner, episodes, predict, fast):
        measured = [_measure(learner, guess, episode.query_y) for guess in guesses]
        metric = measured[0][0]
        rows.append([value for _, value in measured])
    if not rows:
        raise FewstepError("There are no tasks to evaluate on. A generator can be used once only: pass a list.")
    return [TaskScores(metric, list(values), learner.normalization) for values in zip(*rows, strict=True)]


def metric_label(metric: str) -> str:
    return {"accuracy": "accuracy, %", "mse": "MSE"}.get(metric, metric)


def better_sign(metric: str) -> int:
    """1 where higher is better."""
    return 1 if metric in ("accuracy", "return") else -1


def improves(metric: str, mean: float, best: float | None) -> bool:
    return math.isfinite(mean) and (best is None or better_sign(metric) * (mean - best) > 0)


@torch.no_grad()
def _measure(learner: Learner, predictions: Tensor, targets: Tensor) -> tuple[str, float]:
    if isinstance(predictions, Tensor) and not targets.is_floating_point() and predictions.ndim == targets.ndim + 1:
        # Classes are the second dimension, as for cross_entropy, unless only the last one fits.
        classes = 1 if predictions.shape[2:] == targets.shape[1:] else -1
        right = (predictions.argmax(classes) == targets) & predictions.isfinite().all(classes)
        return "accuracy", right.sum().item() / max(1, int((targets >= 0).sum()))  # a negative label is padding
    squared = learner.loss is F.mse_loss or (isinstance(learner.loss, nn.MSELoss) and learner.loss.reduction == "mean")
    unit = learner.loss.scale**2 if isinstance(learner.loss, ScaledMSE) else 1
    return "mse" if squared else "loss", unit * learner.loss(predictions, targets).item()
