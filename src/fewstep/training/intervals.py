"""95% confidence intervals from Student's t distribution."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fewstep.distributions import student_quantile


def ci95(values: ArrayLike) -> float:
    """Half the width of the 95% interval for the mean of independent values: t·std/√n.

    It is NaN for fewer than two values, or if one is not finite.
    """
    sample = np.asarray(values, dtype=float)
    if sample.size < 2 or not np.isfinite(sample).all():
        return math.nan
    with np.errstate(over="ignore"):
        return student_quantile(sample.size - 1) * float(sample.std(ddof=1)) / math.sqrt(sample.size)
