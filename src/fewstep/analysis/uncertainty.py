"""Intervals that count the variation between seeds as well as between tasks."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Estimate:
    mean: float
    ci95: float

    @property
    def excludes_zero(self) -> bool:
        return abs(self.mean) > self.ci95


def estimate(table: ArrayLike) -> Estimate:
    """The mean of scores (seeds, tasks), with a 95% interval for what new seeds would score on new tasks.

    Every seed has the same tasks, so the spread of the seeds' means misses the luck of the tasks, whose variance is
    added. Each part takes Student's t at its own degrees of freedom (Banerjee's interval), since pooling them is too
    bold where few seeds agree by luck. With one seed only the tasks can count.
    """
    scores = np.asarray(table, dtype=float)
    seeds, tasks = scores.shape
    if not np.isfinite(scores).all():
        return Estimate(math.nan, math.nan)
    by_seed, by_task, mean = scores.mean(1), scores.mean(0), float(scores.mean())
    parts = [(by_task.var(ddof=1) / tasks, tasks - 1)]  # a variance of the mean, and its degrees of freedom
    if seeds > 1:
        # What belongs to one seed on one task is in both means' spreads, and must count once.
        residual = ((scores - by_seed[:, None] - by_task + mean) ** 2).sum() / ((seeds - 1) * (tasks - 1))
        shared = max(0.0, parts[0][0] - residual / (seeds * tasks))
        parts = [(shared, tasks - 1), (by_seed.var(ddof=1) / seeds, seeds - 1)]
    return Estimate(mean, math.sqrt(sum(student_975(degrees) ** 2 * variance for variance, degrees in parts)))


@functools.cache
def student_975(freedom: float) -> float:
    """The 97.5% point of Student's t. With t = √ν·tan θ, the density of θ is proportional to cos^(ν−1) θ."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
