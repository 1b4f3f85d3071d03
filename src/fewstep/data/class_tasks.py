"""Drawing episodes and batches from examples that are grouped by class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data.episode import Episode, map_tensors
from fewstep.data.stream import SPLIT_WORDS, Split, TaskStream
from fewstep.errors import FewstepError, advice, check_count, has_flag, option


@dataclass(frozen=True)
class Pool:
    """The examples of one split, from which episodes are drawn."""

    noun: ClassVar[str] = "example"
    values: NDArray[Any]
    rows: Mapping[Any, range]  # each class's range in `values`

    @property
    def classes(self) -> int:
        return len(self.rows)

    def draw(self, random: np.random.Generator, classes: NDArray[np.int64], queries: int, shots: int) -> torch.Tensor:
        """Draw examples of the given classes at random, as (classes, queries + shots, ...)."""
        rows = list(self.rows.values())
        return self.take(np.stack([pick(random, rows[number], queries, shots) for number in classes]))

    def totals(self) -> list[float]:
        """Return a checksum for each class, which changes when any of its examples does."""
        parts = (np.nan_to_num(self.values[rows.start : rows.stop], posinf=0, neginf=0) for rows in self.rows.values())
        return [np.abs(part).sum(dtype=np.float64).item() for part in parts]

    def take(self, rows: NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(self.values[rows])


def pick(random: np.random.Generator, rows: range, queries: int, shots: int) -> NDArray[np.int64]:
    """Pick the rows of the queries, followed by those of the support set. If there are too few, queries repeat."""
    order = rows.start + random.permutation(len(rows))[: queries + shots]
    return np.concatenate([np.resize(order[:-shots], queries), order[-shots:]])


class ClassTasks(TaskStream):
    """N-way episodes, labelled 0 to N − 1. With `uneven`, a class needs only one example beyond its shots."""

    def __init__(self, pool: Pool, split: Split, ways: int, shots: int, queries: int, seed: int, uneven: bool) -> None:
        super().__init__(split, shots, queries, seed)
        check_count("ways", ways, minimum=2)
        self.pool = pool
        self._ways = ways
        least = 1 if uneven else queries
        if short := [name for name, rows in pool.rows.items() if len(rows) < shots + least]:
            name = min(short, key=lambda name: len(pool.rows[name]))
            count = len(pool.rows[name])
            others = f", and {len(short) - 1} more {SPLIT_WORDS[split]} classes are short" if short[1:] else ""
            remedy = f"{_remedy_for_small_class(split, count > shots)}, add" if count > 1 else "Add"
            raise FewstepError(
                f"Class {name!r} has {count} {pool.noun}(s), but a task needs {shots + least} ({shots} shots + "
                f"{least} queries){others}. {remedy} {pool.noun}s, or remove the class."
            )

    def task_at(self, index: int) -> Episode:
        random = self._generator(index)
        classes, labels = self._choose_classes(random)
        x = self.pool.draw(random, classes, self.queries, self.shots)
        support = map_tensors(lambda tensor: tensor[:, self.queries :].flatten(0, 1), x)
        query = map_tensors(lambda tensor: tensor[:, : self.queries].flatten(0, 1), x)
        return Episode(support, labels.repeat_interleave(self.shots), query, labels.repeat_interleave(self.queries))

    def totals(self) -> list[float]:
        return self.pool.totals()

    def _choose_classes(self, random: np.random.Generator) -> tuple[NDArray[np.int64], torch.Tensor]:
        return random.choice(self.pool.classes, self._ways, replace=False), torch.arange(self._ways)


def _remedy_for_small_class(split: Split, has_a_query: bool) -> str:
    """Say which settings would make a task take fewer examples of each class."""
    names = ["shots", "train_shots"] if split == "train" and has_flag("train_shots") else ["shots"]
    flags = ", ".join(map(option, names))
    if not has_a_query:
        return f"Lower {flags}"
    uneven = advice(", give --uneven" if has_flag("uneven") else "", ", give uneven=True")
    return f"Lower {flags} or {option('queries' if split == 'train' else 'test_queries', 'queries')}{uneven}"


class ClassBatches(ClassTasks):
    """Batches for classical training: a label is the class's index among all `classes` of the split."""

    labels_are_global = True

    @property
    def classes(self) -> int:
        return self.pool.classes

    def _choose_classes(self, random: np.random.Generator) -> tuple[NDArray[np.int64], torch.Tensor]:
        classes = np.resize(random.permutation(self.classes), self._ways)  # classes repeat if there are too few
        return classes, torch.from_numpy(classes)
