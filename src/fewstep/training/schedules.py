"""Schedules: functions from the number of finished iterations to a factor on the outer rates."""

import math
from collections.abc import Callable, Mapping

from fewstep.errors import check_count, check_rate

Schedule = Callable[[int], float]


def cosine_decay(iterations: int, *, every: int = 1) -> Schedule:
    """Fall from 1 to 0 along half a cosine over `iterations`, moving once in `every` iterations."""
    check_count("iterations", iterations)
    check_count("every", every)
    return lambda done: 0.5 * (1 + math.cos(math.pi * min(done - done % every, iterations) / iterations))


def linear_decay(iterations: int, *, every: int = 1) -> Schedule:
    """Fall from 1 to 0 along a line over `iterations`, moving once in `every` iterations."""
    check_count("iterations", iterations)
    check_count("every", every)
    return lambda done: 1 - min(done - done % every, iterations) / iterations


def step_decay(factor: float, *, every: int) -> Schedule:
    """Multiply by `factor` once in `every` iterations."""
    check_rate("factor", factor)
    check_count("every", every)
    return lambda done: factor ** (done // every)


def plateaus(iterations: int, factors: Mapping[float, float]) -> Schedule:
    """Hold each factor from its fraction of the run onwards. `factors` maps fractions to factors."""
    return lambda done: next((f for share, f in reversed([*factors.items()]) if done >= round(share * iterations)), 1.0)
