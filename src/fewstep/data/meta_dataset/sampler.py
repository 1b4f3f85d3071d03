"""How many classes an episode has, and how many examples of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_SHARE = 100  # the most that one class adds to the support budget


@dataclass(frozen=True)
class Sampler:
    """Draws the classes and the sizes of Meta-Dataset's variable episodes. The defaults are the benchmark's.

    1. The number of classes N is uniform from `min_ways` to min(`max_ways`, the size of a random group).
    2. With n images in a class, every class has q = min(`max_queries`, min ⌊n / 2⌋) queries.
    3. With β uniform in [0, 1), the support budget is S = min(`max_support`, Σ ⌊β · min(100, n − q) + 1⌋).
    4. With u uniform in [ln ½, ln 2) for each class, its share R is proportional to n · exp(u).
    5. It has min(⌊R · (S − N)⌋ + 1, n − q) support images.
    """

    min_ways: int = 5
    max_ways: int = 50
    max_support: int = 500
    max_queries: int = 10

    def classes(self, random: np.random.Generator, groups: Sequence[Sequence[str]], whole: bool) -> list[str]:
        """Draw classes from one random group: as many as fit if `whole`, and otherwise a uniform number of them."""
        group = groups[int(random.integers(len(groups)))]
        most = min(self.max_ways, len(group))
        ways = most if whole else int(random.integers(self.min_ways, most + 1))
        return [group[index] for index in random.choice(len(group), ways, replace=False)]

    def counts(self, random: np.random.Generator, sizes: NDArray[np.int64]) -> tuple[NDArray[np.int64], int]:
        """Draw each class's shots, and the number of queries per class, given how many images each class has."""
        queries = min(self.max_queries, int(sizes.min()) // 2)
        left = sizes - queries
        budget = min(self.max_support, np.floor(random.random() * np.minimum(MAX_SHARE, left) + 1).sum())
        weights = sizes * np.exp(random.uniform(math.log(0.5), math.log(2), len(sizes)))
        shots = np.floor(weights / weights.sum() * (budget - len(sizes))).astype(np.int64) + 1
        return np.minimum(shots, left), queries
