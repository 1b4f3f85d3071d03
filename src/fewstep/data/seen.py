"""Recording the examples that a model has seen, and finding them in its validation and test splits.

How an example is recognised is up to its data set: see the methods of `Groups`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.data.digests import Identities
from fewstep.data.groups import KINDS, Groups
from fewstep.data.images.folders import class_key
from fewstep.data.stream import SPLIT_WORDS, Split
from fewstep.data.tables.column_identities import COLUMN, Columns

EARLIER: dict[Split, tuple[Split, ...]] = {"train": (), "val": ("train",), "test": ("train", "val")}


@dataclass(frozen=True)
class Seen:
    """A record of one run's training examples, or of its validation examples.

    Attributes:
        kind: the `Groups.kind` of the data.
        keys: the groups' normalised names and synsets.
        sizes: the number of examples in each group.
        identities: one row per example, group after group.
        fingerprints: hashes of whole groups, for a run that recorded nothing else.
        columns: the distinctive columns of a table's tasks.
        header: the names of a table's features and target.
    """

    split: Split
    kind: str
    keys: Sequence[str] = ()
    sizes: Sequence[int] = ()
    identities: Identities = field(default_factory=lambda: np.empty((0, 1), np.int64))
    fingerprints: Sequence[str] = ()
    columns: Columns = field(default_factory=lambda: np.empty(0, COLUMN))
    header: Sequence[str] = ()

    @classmethod
    def of(cls, groups: Groups, split: Split, names: Sequence[str]) -> "Seen":
        """Record the named groups as seen in `split`."""
        if not names:
            return cls(split, groups.kind)
        each = [groups.identities(name) for name in names]
        keys = sorted({key for name in names for key in name_keys(name, groups.synsets)})
        return cls(split, groups.kind, keys, list(map(len, each)), np.concatenate(each), **groups.seen_fields(names))

    def find(self, examples: Identities, header: Sequence[str] = ()) -> NDArray[np.int64]:
        """Return the index in `identities` of what each example is a copy of, or −1. `header` is the examples' own."""
        if not len(self.identities):
            return np.full(len(examples), -1)
        return KINDS[self.kind].find_copies(examples, self, header)

    def count_by_group(self, found: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the recorded groups that a result of `find` points into, and how many examples of each it hits."""
        group_of = np.searchsorted(np.cumsum(self.sizes), np.unique(found[found >= 0]), "right")
        return np.unique(group_of, return_counts=True)

    def covers_a_group(self, found: NDArray[np.int64]) -> bool:
        """Whether a result of `find` hits most of the examples of one recorded group."""
        return any(2 * count > self.sizes[group] for group, count in zip(*self.count_by_group(found), strict=True))


@dataclass(frozen=True)
class LeftOut:
    """The groups and examples that are removed from a held-out split.

    Attributes:
        groups: the groups that are removed whole.
        examples: for each other group, the indices of the examples that are removed.
        files: the names of those examples, if they are files.
        named: those of `groups` that share only their name with what was seen.
    """

    split: Split
    kind: str
    by_task: bool = False
    groups: Sequence[str] = ()
    examples: Mapping[str, Sequence[int]] = field(default_factory=dict)
    files: Sequence[str] = ()
    named: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.groups or self.examples)

    def __str__(self) -> str:
        text = f"Left out of the {SPLIT_WORDS[self.split]} tasks, as already seen by name or content: {self.listed()}."
        if self.named:
            one, many = ("task", "tasks") if self.by_task else ("class", "classes")
            which = "Those" if len(self.named) == len(self.groups) else f"Of those, {_first_few(self.named)}"
            text += (
                f" {which} match by name only, as new {self.kind}s of a seen {one} would. If they are other {many}, "
                "rename them."
            )
        return text

    def listed(self) -> str:
        parts = []
        if self.groups:
            noun = "task(s)" if self.by_task else "class(es)"
            parts.append(f"{len(self.groups):,} {noun} ({_first_few(self.groups)})")
        if self.examples:
            where = _first_few(self.files) if self.files else f"of {_first_few(list(self.examples))}"
            parts.append(f"{sum(map(len, self.examples.values())):,} {self.kind}(s) ({where})")
        return " and ".join(parts)

    def record(self) -> dict[str, Any]:
        return {
            "tasks" if self.by_task else "classes": list(self.groups),
            "examples": {name: len(indices) for name, indices in self.examples.items()},
            "files": list(self.files),
            **({"by_name_only": list(self.named)} if self.named else {}),
        }


def overlap(groups: Groups, split: Split, seen: Iterable[Seen], least: int = 1) -> LeftOut:
    """Find what must be left out of a held-out split because an earlier split has seen it.

    A group is removed whole if its name or synset was seen, if it is a copy of a seen group, or if fewer than `least`
    of its examples would remain.
    """
    names = groups.split[split]
    parts = [part for part in seen if part.kind == groups.kind and part.split in EARLIER[split]]
    whole, copies = _find_copies(groups, names, parts)
    keys = {key for part in parts for key in part.keys}
    known = [name for name in names if keys & name_keys(name, groups.synsets)]
    named = [name for name in known if not (name in whole or name in copies or synset_of(name, groups.synsets))]
    whole.update(known, (name for name, indices in copies.items() if len(groups.rows[name]) - len(indices) < least))
    examples = {name: indices for name, indices in copies.items() if name not in whole}
    files = [file for name, indices in examples.items() for file in groups.file_names(name, indices)]
    removed = [name for name in names if name in whole]
    return LeftOut(split, groups.kind, groups.by_task, removed, examples, files, named)


def with_seen_content(groups: Groups, names: Sequence[str], seen: Iterable[Seen]) -> set[str]:
    """Return those of the named groups that hold a seen example. Their names play no part."""
    whole, copies = _find_copies(groups, names, [part for part in seen if part.kind == groups.kind])
    return whole | copies.keys()


def seen_in(groups: Groups) -> list[Seen]:
    """Record the training and validation splits, which a run sees before its test."""
    return [Seen.of(groups, split, groups.split[split]) for split in EARLIER["test"]]


def name_keys(name: str, synsets: Mapping[str, str]) -> set[str]:
    """Return the keys by which class names are compared: `Maple tree` matches `maple_tree`, and equal synsets match."""
    spaced = re.sub(r"(?<=[^\W\d_])[_-](?=[^\W\d_])", " ", class_key(name))
    return {spaced, synset_of(name, synsets) or spaced}


def synset_of(name: str, synsets: Mapping[str, str]) -> str | None:
    """Return a class's WordNet synset. If the name holds several, as nested folders do, the last one counts."""
    written = re.findall(r"(?<![a-z\d])n[01]\d{7}(?!\d)", name.lower())
    return written[-1] if written else synsets.get(name)


def _find_copies(groups: Groups, names: Sequence[str], seen: Sequence[Seen]) -> tuple[set[str], dict[str, list[int]]]:
    """Return the groups that are copies of seen ones, and the indices of the seen examples in each group."""
    if not names:
        return set(), {}
    each = [groups.identities(name) for name in names]
    joined, starts = np.concatenate(each), np.cumsum(list(map(len, each)))[:-1]
    is_seen = {name: np.zeros(len(examples), bool) for name, examples in zip(names, each, strict=True)}
    whole: set[str] = set()
    for part in seen:
        found = dict(zip(names, np.split(part.find(joined, groups.header), starts), strict=True))
        whole |= groups.copied_groups(found, part)
        if fingerprints := set(part.fingerprints):
            whole.update(name for name in names if groups.fingerprints()[name] in fingerprints)
        for name in names:
            is_seen[name] |= found[name] >= 0
    whole.update(name for name, mask in is_seen.items() if 2 * mask.sum() > len(mask))
    return whole, {name: np.flatnonzero(mask).tolist() for name, mask in is_seen.items() if mask.any()}


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
