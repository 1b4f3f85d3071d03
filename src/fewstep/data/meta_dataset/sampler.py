"""How many classes an episode has, and how many examples of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_SHARE = 100  # of one class in the support budget


@dataclass(frozen=True)
class Sampler:
    """The defaults are Meta-Dataset's."""

    min_ways: int = 5
    max_ways: int = 50
    max_support: int = 500
    max_queries: int = 10

    def classes(self, random: np.random.Generator, groups: Sequence[Sequence[str]], whole: bool) -> list[str]:
        """From one group: all that fit if it is taken `whole`, and otherwise a uniform number of them."""
        group = groups[int(random.integers(len(groups)))]
        most = min(self.max_ways, len(group))
        ways = most if whole else int(random.integers(self.min_ways, most + 1))
        return [group[index] for index in random.choice(len(group), ways, replace=False)]

    def counts(self, random: np.random.Generator, sizes: NDArray[np.int64]) -> tuple[NDArray[np.int64], int]:
        """The shots of each class, and the queries of every class, given how many images each has."""
        queries = min(self.max_queries, int(sizes.min()) // 2)
        left = sizes - queries
        budget = min(self.max_support, np.floor(random.random() * np.minimum(MAX_SHARE, left) + 1).sum())
        weights = sizes * np.exp(random.uniform(math.log(0.5), math.log(2), len(sizes)))
        shots = np.floor(weights / weights.sum() * (budget - len(sizes))).astype(np.int64) + 1
        return np.minimum(shots, left), queries
