"""Learned numbers that stay positive."""

import math

import torch.nn.functional as F
from torch import Tensor

ONE = 0.5 * math.log(math.e**2 - 1)  # Sp of this is 1


def positive(x: Tensor) -> Tensor:
    """Sp(x) = ½·log(1 + e²ˣ)."""
    return F.softplus(x, beta=2)
