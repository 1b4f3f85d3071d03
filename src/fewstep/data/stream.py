"""Endless streams of tasks in which task i depends on the seed and on i alone."""

import abc
import itertools
import sys
from collections.abc import Iterator
from typing import Literal, get_args

import numpy as np
from torch.utils.data import Dataset

from fewstep.data.episode import Episode
from fewstep.errors import check_choice, check_count

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}
ENDLESS = sys.maxsize  # the length of a stream


class TaskStream(Dataset[Episode], abc.ABC):
    """An endless sequence of tasks that is the same on every iteration, and draws on no global random state.

    It is a map-style `Dataset` of length `sys.maxsize`, so a `DataLoader` yields the same tasks in the same order for
    any number of workers and any batch size. The tasks are already random, so the loader must not shuffle.
    """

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
    def task_at(self, index: int) -> Episode:
        """Build the task at this position."""

    def totals(self) -> list[float]:
        """Return numbers that change with the data that the tasks are drawn from."""
        return []

    def starting_at(self, index: int) -> Iterator[Episode]:
        """Iterate over the tasks from this position on."""
        return map(self.task_at, itertools.count(index))

    def __iter__(self) -> Iterator[Episode]:
        return self.starting_at(0)

    def __getitem__(self, index: int) -> Episode:
        check_count("The index of a task", index, minimum=0)
        return self.task_at(int(index))

    def __len__(self) -> int:
        return ENDLESS

    def _generator(self, index: int) -> np.random.Generator:
        # The split is part of the key, so that no training seed replays the validation or test tasks.
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(SPLITS.index(self.split), index)))
