"""Intervals that count the variation between seeds as well as between tasks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fewstep.distributions import student_quantile


@dataclass(frozen=True)
class Estimate:
    mean: float
    ci95: float

    @property
    def excludes_zero(self) -> bool:
        return abs(self.mean) > self.ci95


def estimate(table: ArrayLike) -> Estimate:
    """Return the mean of scores (seeds, tasks), with a 95% interval for new seeds on new tasks.

    All seeds share their tasks, so the spread of the seeds' means omits the variance due to tasks, which is added. Each
    part takes Student's t at its own degrees of freedom (Banerjee's interval): pooling them gives too narrow an
    interval when a few seeds agree by chance. With one seed, only the tasks count.
    """
    scores = np.asarray(table, dtype=float)
    seeds, tasks = scores.shape
    if not np.isfinite(scores).all():
        return Estimate(math.nan, math.nan)
    by_seed, by_task, mean = scores.mean(1), scores.mean(0), float(scores.mean())
    parts = [(by_task.var(ddof=1) / tasks, tasks - 1)]  # a variance of the mean, and its degrees of freedom
    if seeds > 1:
        # The seed-by-task interaction is in both variances, and must count only once.
        residual = ((scores - by_seed[:, None] - by_task + mean) ** 2).sum() / ((seeds - 1) * (tasks - 1))
        shared = max(0.0, parts[0][0] - residual / (seeds * tasks))
        parts = [(shared, tasks - 1), (by_seed.var(ddof=1) / seeds, seeds - 1)]
    return Estimate(mean, math.sqrt(sum(student_quantile(degrees) ** 2 * variance for variance, degrees in parts)))
