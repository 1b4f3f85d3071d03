"""Scoring a learner on held-out tasks."""

import itertools
import math
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, checked
from fewstep.errors import FewstepError, check_count
from fewstep.learners.base import Learner

DEFAULT_EPISODES = 600


@dataclass(frozen=True, kw_only=True)
class Score:
    """A mean over tasks. `ci95` is 1.96·std/√episodes, and NaN for a single task."""

    metric: str  # "accuracy" as a fraction, "mse", or "loss" for any other loss
    mean: float
    ci95: float
    episodes: int
    normalization: str

    def __str__(self) -> str:
        if self.metric == "accuracy":
            return f"accuracy {self.mean:.2%} ± {100 * self.ci95:.2f}"
        return f"{self.metric} {self.mean:.4g} ± {self.ci95:.2g}"


def evaluate(
    learner: Learner, tasks: Iterable[Episode], *, episodes: int | None = None, steps: int | None = None
) -> Score:
    """Adapt to each task's support set and score its queries. Nothing about the learner changes.

    Args:
        learner: what to score.
        tasks: held-out episodes.
        episodes: how many to take. By default all of a list, or 600 from a stream.
        steps: adaptation steps, 0 included. By default as many as in training.
    """
    return evaluate_steps(learner, take(tasks, episodes), [steps])[0]


def take(tasks: Iterable[Episode], episodes: int | None) -> Iterable[Episode]:
    if episodes is not None:
        check_count("episodes", episodes)
    return (
        tasks
        if episodes is None and isinstance(tasks, Sized)
        else itertools.islice(tasks, episodes or DEFAULT_EPISODES)
    )


def evaluate_steps(learner: Learner, episodes: Iterable[Episode], steps: Sequence[int | None]) -> list[Score]:
    """A score for each number of steps, from one adaptation per task."""
    device = next(learner.parameters()).device
    rows = []
    for task in episodes:
        episode = checked(task).to(device)
        measured = [_measure(learner, guess, episode.query_y) for guess in learner._predictions(episode, steps)]
        metric = measured[0][0]
        rows.append([value for _, value in measured])
    if not rows:
        raise FewstepError("There are no tasks to evaluate on. A generator can be used once only: pass a list.")
    values = torch.tensor(rows, dtype=torch.float64)
    spread = (1.96 * values.std(0) / math.sqrt(len(rows))).tolist() if len(rows) > 1 else [math.nan] * len(steps)
    return [
        Score(metric=metric, mean=mean, ci95=ci95, episodes=len(rows), normalization=learner.normalization)
        for mean, ci95 in zip(values.mean(0).tolist(), spread, strict=True)
    ]


def improves(metric: str, mean: float, best: float | None) -> bool:
    return math.isfinite(mean) and (best is None or (mean > best if metric == "accuracy" else mean < best))


@torch.no_grad()
def _measure(learner: Learner, predictions: Tensor, targets: Tensor) -> tuple[str, float]:
    if isinstance(predictions, Tensor) and not targets.is_floating_point() and predictions.ndim == targets.ndim + 1:
        # Classes are the second dimension, as for cross_entropy, unless only the last one fits.
        classes = 1 if predictions.shape[2:] == targets.shape[1:] else -1
        right = (predictions.argmax(classes) == targets) & predictions.isfinite().all(classes)
        return "accuracy", right.sum().item() / max(1, int((targets >= 0).sum()))  # a negative label is padding
    squared = learner.loss is F.mse_loss or (isinstance(learner.loss, nn.MSELoss) and learner.loss.reduction == "mean")
    return "mse" if squared else "loss", learner.loss(predictions, targets).item()
