"""Endless streams of tasks in which task i depends on the seed and on i alone."""

import abc
import itertools
from collections.abc import Iterator
from typing import Literal, get_args

import numpy as np

from fewstep.data.episode import Episode
from fewstep.errors import check_choice, check_count

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


class TaskStream(abc.ABC):
    """Every iteration gives the same tasks and draws on no global random state, so a position is all the state."""

    labels_are_global = False

    def __init__(self, split: Split, shots: int, queries: int, seed: int) -> None:
        check_choice("split", split, SPLITS)
        check_count("shots", shots)
        check_count("queries", queries)
        check_count("seed", seed, minimum=0)
        self.split = split
        self.shots = shots
        self.queries = queries
        self.seed = seed

    @abc.abstractmethod
    def task_at(self, index: int) -> Episode: ...

    def totals(self) -> list[float]:
        """Numbers that change with the data that the tasks are drawn from."""
        return []

    def starting_at(self, index: int) -> Iterator[Episode]:
        return map(self.task_at, itertools.count(index))

    def __iter__(self) -> Iterator[Episode]:
        return self.starting_at(0)

    def _generator(self, index: int) -> np.random.Generator:
        # The split is part of the key, so that no training seed replays the validation or test tasks.
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(SPLITS.index(self.split), index)))
