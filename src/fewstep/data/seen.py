"""What a model has seen, and leaving that out of its validation and test tasks."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fewstep.data.folders import class_key
from fewstep.data.groups import Groups
from fewstep.data.identities import Identities, find_images
from fewstep.data.row_identities import copied_groups, find_rows, identify_rows
from fewstep.data.stream import SPLIT_WORDS, Split
from fewstep.data.table_set import TableSet

Kind = Literal["image", "row"]
WORDS: dict[Kind, int] = {"image": 3, "row": 2}  # in an identity
EARLIER: dict[Split, tuple[Split, ...]] = {"train": (), "val": ("train",), "test": ("train", "val")}


@dataclass(frozen=True)
class Seen:
    """The training or the validation examples of one run, group after group.

    Attributes:
        keys: of the groups' names and synsets.
        fingerprints: of whole groups, from a run that recorded nothing else.
    """

    split: Split
    kind: Kind
    keys: Sequence[str]
    sizes: Sequence[int]
    identities: Identities
    fingerprints: Sequence[str] = ()

    @classmethod
    def of(cls, groups: Groups, split: Split, names: Sequence[str]) -> "Seen":
        kind, each = kind_of(groups), _identities(groups, names)
        keys = sorted({key for name in names for key in name_keys(name, groups._synsets)})
        return cls(split, kind, keys, list(map(len, each)), _joined(each, kind))

    def find(self, examples: Identities) -> NDArray[np.int64]:
        """The place here of what each is a copy of, or −1."""
        return (find_images if self.kind == "image" else find_rows)(examples, self.identities)


@dataclass(frozen=True)
class LeftOut:
    """What is taken from a held-out split.

    Attributes:
        groups: those that go whole.
        examples: in the groups that stay, the places of the examples that go.
        files: the names of those examples, where they are files.
    """

    split: Split
    kind: Kind
    by_task: bool = False
    groups: Sequence[str] = ()
    examples: Mapping[str, Sequence[int]] = field(default_factory=dict)
    files: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.groups or self.examples)

    def __str__(self) -> str:
        return f"Left out of the {SPLIT_WORDS[self.split]} tasks, as already seen by name or content: {self.listed()}."

    def listed(self) -> str:
        parts = []
        if self.groups:
            parts.append(f"{len(self.groups):,} {'task(s)' if self.by_task else 'class(es)'} ({_some(self.groups)})")
        if self.examples:
            where = _some(self.files) if self.files else f"of {_some(list(self.examples))}"
            parts.append(f"{sum(map(len, self.examples.values())):,} {self.kind}(s) ({where})")
        return " and ".join(parts)

    def record(self) -> dict[str, Any]:
        return {
            "tasks" if self.by_task else "classes": list(self.groups),
            "examples": {name: len(places) for name, places in self.examples.items()},
            "files": list(self.files),
        }


def overlap(groups: Groups, split: Split, seen: Iterable[Seen], least: int = 1) -> LeftOut:
    """What of a held-out split has been seen. What only validation has seen may validate again.

    A group goes whole if its name or synset was seen, if most of its examples were, if it holds most of a group that
    was, or if leaving out its seen examples would leave fewer than `least`.
    """
    kind, names = kind_of(groups), groups.split[split]
    each = _identities(groups, names)
    joined, ends = _joined(each, kind), np.cumsum(list(map(len, each)), dtype=np.int64)
    copies = {name: np.zeros(len(examples), bool) for name, examples in zip(names, each, strict=True)}
    whole: set[str] = set()
    for part in (part for part in seen if part.kind == kind and part.split in EARLIER[split]):
        keys, owners = set(part.keys), np.repeat(np.arange(len(part.sizes)), np.array(part.sizes, np.int64))
        whole.update(name for name in names if keys & name_keys(name, groups._synsets))
        if fingerprints := set(part.fingerprints):
            whole.update(name for name in names if groups._fingerprints()[name] in fingerprints)
        if kind == "row":
            copied = copied_groups(each, part.identities, part.sizes)
            whole.update(name for name, is_copy in zip(names, copied, strict=True) if is_copy)
        for name, places in zip(names, np.split(part.find(joined), ends)[:-1], strict=True):
            copies[name] |= places >= 0
            sources, counts = np.unique(owners[np.unique(places[places >= 0])], return_counts=True)
            if any(2 * count > part.sizes[source] for source, count in zip(sources, counts, strict=True)):
                whole.add(name)
    for name, mask in copies.items():
        if mask.any() and (mask.mean() > 0.5 or len(groups._rows[name]) - mask.sum() < least):
            whole.add(name)
    examples = {
        name: np.flatnonzero(mask).tolist() for name, mask in copies.items() if mask.any() and name not in whole
    }
    files = [file for name, places in examples.items() for file in groups._file_names(name, places)]
    by_task = isinstance(groups, TableSet) and bool(groups.schema.task)
    return LeftOut(split, kind, by_task, [name for name in names if name in whole], examples, files)


def seen_in(groups: Groups) -> list[Seen]:
    """What a run on these groups sees before its test."""
    return [Seen.of(groups, split, groups.split[split]) for split in EARLIER["test"]]


def kind_of(groups: Groups) -> Kind:
    return "row" if isinstance(groups, TableSet) else "image"


def name_keys(name: str, synsets: Mapping[str, str]) -> set[str]:
    """What two names of one class have in common: `Maple tree` and `maple_tree`, or a synset under any prefix."""
    spaced = re.sub(r"(?<=[^\W\d_])[_-](?=[^\W\d_])", " ", class_key(name))
    return {spaced, synset_of(name, synsets) or spaced}


def synset_of(name: str, synsets: Mapping[str, str]) -> str | None:
    """The last in the name, since folders may be nested as WordNet is."""
    written = re.findall(r"(?<![a-z\d])n[01]\d{7}(?!\d)", name.lower())
    return written[-1] if written else synsets.get(name)


def _identities(groups: Groups, names: Sequence[str]) -> list[Identities]:
    if not isinstance(groups, TableSet):
        return [groups._identities(name) for name in names]
    schema, sizes = groups.schema, list(map(len, groups._rows.values()))
    answers = [schema.classes[int(at)] for at in groups._answers] if schema.classes else groups._answers.tolist()
    rows = identify_rows(schema, groups._read, answers, sizes)
    return [rows[groups._rows[name].start : groups._rows[name].stop] for name in names]


def _joined(each: Sequence[Identities], kind: Kind) -> Identities:
    return np.concatenate([np.empty((0, WORDS[kind]), np.int64), *each])


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")
