"""95% confidence intervals from Student's t distribution."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike


def ci95(values: ArrayLike) -> float:
    """Half the width of the 95% interval for the mean of independent values: t·std/√n.

    It is NaN for fewer than two values, or if one is not finite.
    """
    sample = np.asarray(values, dtype=float)
    if sample.size < 2 or not np.isfinite(sample).all():
        return math.nan
    with np.errstate(over="ignore"):
        return student_975(sample.size - 1) * float(sample.std(ddof=1)) / math.sqrt(sample.size)


@functools.cache
def student_975(freedom: float) -> float:
    """The 97.5% quantile of Student's t with this many degrees of freedom, ν.

    With t = √ν·tan θ, the density of θ is proportional to cos^(ν−1) θ, which is integrated numerically.
    """
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
