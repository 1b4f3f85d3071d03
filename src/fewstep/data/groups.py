"""What every data set shares: its examples in groups, which are split three ways."""

import copy
import hashlib
import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewstep.data.class_tasks import ClassBatches, ClassTasks, Pool
from fewstep.data.stream import SPLIT_WORDS, SPLITS, Split
from fewstep.errors import FewstepError, advice, check_choice, check_count, has_flag, option

Name = TypeVar("Name")


class Groups:
    """A group is a class, or the rows of one task. `values` holds the examples, group after group."""

    values: NDArray[Any]
    split_is_given = False

    def __init__(self, sizes: Mapping[Any, int], split: Mapping[Split, Sequence[Any]]) -> None:
        self.split = {part: list(names) for part, names in split.items()}
        self.rows = ranges(sizes)
        self._hashes: dict[str, str] = {}
        self.synsets: Mapping[str, str] = {}  # of ImageNet's classes whose names do not hold one

    def pool(self, split: Split) -> Pool:
        return Pool(self.values, self.rows_of(split))

    def rows_of(self, split: Split) -> dict[Any, range]:
        check_choice("split", split, SPLITS)
        return {name: self.rows[name] for name in self.split[split]}

    def class_tasks(
        self, pool: Pool, split: Split, ways: int, shots: int, queries: int, seed: int, uneven: bool
    ) -> ClassTasks:
        check_count("ways", ways, minimum=2)
        self._check_classes(split, pool, ways)
        return ClassTasks(pool, split, ways, shots, queries, seed, uneven)

    def class_batches(
        self, pool: Pool, split: Split, ways: int, shots: int, queries: int, seed: int, uneven: bool
    ) -> ClassBatches:
        self._check_classes(split, pool, 2)
        return ClassBatches(pool, split, ways, shots, queries, seed, uneven)

    def _check_classes(self, split: Split, pool: Pool, ways: int) -> None:
        if pool.classes < ways:
            counts = ", ".join(f"{len(part)} {SPLIT_WORDS[key]}" for key, part in self.split.items())
            raise FewstepError(
                f"{ways}-way tasks need {ways} classes in each split, but the {SPLIT_WORDS[split]} split has "
                f"{len(pool.rows)} (the data has {len(self.rows)} classes: {counts}). {self._remedy(split, pool)}"
            )

    def _remedy(self, split: Split, pool: Pool) -> str:
        if not has_flag("ways"):
            return advice("Give data with more classes.", f"Lower {option('ways')}, or add classes.")
        flags = "--ways or --train-ways" if split == "train" else "--ways"
        lower = f"Lower {flags}, or add classes" if len(self.rows) >= 6 else "Training takes at least 6, at --ways 2"
        if pool.noun == "image":
            return f"{lower}. For a few classes of photos, `fewstep adapt` needs no training."
        return f"{lower}. If the rows belong to patients or machines, give --task."

    def fingerprints(self) -> dict[str, str]:
        """Each group's examples as a hash, which is the same wherever the files are and however they are packed."""
        if not self._hashes:
            parts = {name: self.values[rows.start : rows.stop] for name, rows in self.rows.items()}
            self._hashes = {name: hashlib.sha256(part.data).hexdigest()[:16] for name, part in parts.items()}
        return self._hashes

    def identities(self, name: str) -> NDArray[np.int64]:
        """Of a class's images, as `identities.identify` makes them."""
        raise NotImplementedError

    def file_names(self, name: str, places: Sequence[int]) -> list[str]:
        """Of some examples of a group, if they are files."""
        return []

    def without(self, split: Split, names: Collection[str], examples: Mapping[str, Sequence[int]]) -> Self:
        """A copy whose `split` lacks some groups, and the `examples` at some places of the others."""
        narrowed, gone = copy.copy(self), set(names)
        narrowed.split = {**self.split, split: [name for name in self.split[split] if name not in gone]}
        narrowed.rows, narrowed._hashes = dict(self.rows), dict(self.fingerprints())
        for name, places in examples.items():
            narrowed.rows[name] = self.rows[name][: -len(places)]
            narrowed._hashes[name] = hashlib.sha256(f"{self._hashes[name]} {list(places)}".encode()).hexdigest()[:16]
        if examples:
            narrowed._keep({name: np.delete(np.arange(len(self.rows[name])), at) for name, at in examples.items()})
        return narrowed

    def _keep(self, kept: Mapping[str, NDArray[np.int64]]) -> None:
        """Move the examples at these places of each group to its start."""
        order = np.arange(len(self.values))
        for name, places in kept.items():
            rows = self.rows[name]
            order[rows.start : rows.stop] = rows.start + places
        self._reorder(order)

    def _reorder(self, order: NDArray[np.int64]) -> None:
        self.values = self.values[order]


def ranges(sizes: Mapping[Name, int]) -> dict[Name, range]:
    ends = itertools.accumulate(sizes.values())
    return {name: range(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def assign_splits(
    names: Iterable[str], assigned: dict[Split, list[str]], seed: int, at_least: int
) -> dict[Split, list[str]]:
    """Keep what is `assigned`, and fill an absent val or test split from the training groups.

    Each takes a fifth of them, or `at_least`. The order comes from hashes, so no library's version changes it.
    """
    given = assigned.get("train", []) if assigned else names
    pool = sorted(given, key=lambda name: hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest())
    share = max(at_least, len(pool) // 5)
    split = dict(assigned)
    for held_out in ("test", "val"):
        if held_out not in split:
            split[held_out], pool = pool[:share], pool[share:]
    split["train"] = pool
    return {part: sorted(split[part]) for part in SPLITS}
