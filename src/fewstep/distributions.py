"""Quantiles of Student's t distribution."""

import functools
import math

import numpy as np


@functools.lru_cache(1024)
def student_quantile(freedom: float, coverage: float = 0.95) -> float:
    """The t for which Student's t with this many degrees of freedom, ν, lies within ±t with probability `coverage`.

    With t = √ν·tan θ, the density of θ is proportional to cos^(ν−1) θ, which is integrated numerically.
    """
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(coverage * mass[-1], mass, edges[1:]))
