"""The base class of the data sets: examples in groups, with the groups split into train, val and test."""

import copy
import hashlib
import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewstep.data.class_tasks import ClassBatches, ClassTasks, Pool
from fewstep.data.digests import Identities, digest_of, find_digests
from fewstep.data.stream import SPLIT_WORDS, SPLITS, Split
from fewstep.errors import FewstepError, advice, check_choice, check_count, has_flag, option

if TYPE_CHECKING:
    from fewstep.data.seen import Seen

Name = TypeVar("Name")


class Groups:
    """A data set whose examples are in groups. A group is a class, or the rows of one task.

    By default, two examples are copies if their values are equal. A subclass that recognises copies in another way has
    a `kind` of its own, and overrides `identities` and `find_copies`.

    Attributes:
        values: the examples, group after group.
        rows: each group's range in `values`.
        split: the groups' names under "train", "val" and "test".
    """

    kind: ClassVar[str] = "example"  # what messages and a run's record call one example
    values: NDArray[Any]
    split_is_given = False
    by_task = False  # whether the groups are tasks, not classes
    header: Sequence[str] = ()  # the names of an example's fields, if it has any

    def __init_subclass__(cls) -> None:
        KINDS.setdefault(cls.kind, cls)

    def __init__(self, sizes: Mapping[Any, int], split: Mapping[Split, Sequence[Any]]) -> None:
        self.split = {part: list(names) for part, names in split.items()}
        self.rows = ranges(sizes)
        self._hashes: dict[str, str] = {}
        self.synsets: Mapping[str, str] = {}  # for ImageNet classes whose names do not include their synset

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
                f"{len(pool.rows)} (the data has {len(self.rows)} classes: {counts}). {self._remedy(split)}"
            )

    def _remedy(self, split: Split) -> str:
        """Say what to do about a split with too few classes."""
        if not has_flag("ways"):
            return advice("Give data with more classes.", f"Lower {option('ways')}, or add classes.")
        flags = f"{option('ways')} or {option('train_ways')}" if split == "train" else option("ways")
        remedy = f"Lower {flags}, or add classes."
        if len(self.rows) < 6:
            remedy = f"Training takes at least 6, at {advice('--ways 2', '`ways=2`')}."
        return f"{remedy} {self._alternative()}".strip()

    def _alternative(self) -> str:
        """Suggest another way to use data that has too few classes."""
        return ""

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each group's examples, independent of where the files are and how they are packed."""
        if not self._hashes:
            parts = {name: self.values[rows.start : rows.stop] for name, rows in self.rows.items()}
            self._hashes = {name: hashlib.sha256(part.data).hexdigest()[:16] for name, part in parts.items()}
        return self._hashes

    def identities(self, name: str) -> Identities:
        """Return what a run records of each example of a group, to recognise it later."""
        return np.array([[digest_of(self.values[row].tobytes())] for row in self.rows[name]], np.int64)

    @staticmethod
    def find_copies(examples: Identities, seen: "Seen", header: Sequence[str]) -> NDArray[np.int64]:
        """Return the index in `seen.identities` of what each example is a copy of, or −1."""
        return find_digests(examples[:, 0], seen.identities[:, 0])

    def copied_groups(self, found: Mapping[str, NDArray[np.int64]], seen: "Seen") -> set[str]:
        """Return the groups that are copies of a seen group, given the result of `find_copies` for each."""
        return {name for name, indices in found.items() if seen.covers_a_group(indices)}

    def seen_fields(self, names: Sequence[str]) -> dict[str, Any]:
        """Return any further fields of `Seen` that `find_copies` and `copied_groups` need."""
        return {}

    def file_names(self, name: str, indices: Sequence[int]) -> list[str]:
        """Return the file names of some examples of a group, or nothing if the examples are not files."""
        return []

    def without(self, split: Split, names: Collection[str], examples: Mapping[str, Sequence[int]]) -> Self:
        """Return a copy whose `split` lacks the groups in `names`, and the other groups' `examples`, by index."""
        narrowed: Self = copy.copy(self)
        gone = set(names)
        narrowed.split = {**self.split, split: [name for name in self.split[split] if name not in gone]}
        narrowed.rows, narrowed._hashes = dict(self.rows), dict(self.fingerprints())
        for name, indices in examples.items():
            narrowed.rows[name] = self.rows[name][: -len(indices)]
            narrowed._hashes[name] = hashlib.sha256(f"{self._hashes[name]} {list(indices)}".encode()).hexdigest()[:16]
        if examples:
            narrowed._keep({name: np.delete(np.arange(len(self.rows[name])), at) for name, at in examples.items()})
        return narrowed

    def _keep(self, kept: Mapping[str, NDArray[np.int64]]) -> None:
        """Move the examples at these indices to the start of their group."""
        order = np.arange(len(self.values))
        for name, indices in kept.items():
            rows = self.rows[name]
            order[rows.start : rows.stop] = rows.start + indices
        self._reorder(order)

    def _reorder(self, order: NDArray[np.int64]) -> None:
        self.values = self.values[order]


KINDS: dict[str, type[Groups]] = {Groups.kind: Groups}  # the class that recognises each kind's examples


def ranges(sizes: Mapping[Name, int]) -> dict[Name, range]:
    """Lay groups of these sizes end to end, and return the range of each."""
    ends = itertools.accumulate(sizes.values())
    return {name: range(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def assign_splits(
    names: Iterable[str], assigned: dict[Split, list[str]], seed: int, at_least: int
) -> dict[Split, list[str]]:
    """Split the groups: keep what is `assigned`, and fill a missing val or test split from the training groups.

    Each takes a fifth of them, and no fewer than `at_least`. They are shuffled by hash, so that the result does not
    depend on any library's version.
    """
    given = assigned.get("train", []) if assigned else names
    remaining = sorted(given, key=lambda name: hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest())
    share = max(at_least, len(remaining) // 5)
    split = dict(assigned)
    for held_out in ("test", "val"):
        if held_out not in split:
            split[held_out], remaining = remaining[:share], remaining[share:]
    split["train"] = remaining
    return {part: sorted(split[part]) for part in SPLITS}
