"""What a model has seen, and leaving that out of its validation and test tasks."""

import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fewstep.data.groups import Groups
from fewstep.data.images.folders import class_key
from fewstep.data.images.identities import Identities, find_images
from fewstep.data.stream import SPLIT_WORDS, Split
from fewstep.data.tables.column_identities import COLUMN, Columns, compare_tasks, identify_columns, to_record
from fewstep.data.tables.row_identities import copied_groups, find_rows, identify_rows
from fewstep.data.tables.table_set import TableSet

Kind = Literal["image", "row"]
WORDS: dict[Kind, int] = {"image": 3, "row": 4}  # in an identity
EARLIER: dict[Split, tuple[Split, ...]] = {"train": (), "val": ("train",), "test": ("train", "val")}
_SEVERAL = 3  # distinctive rows of one seen task, which make a task that task

_tables = weakref.WeakKeyDictionary[TableSet, tuple[Identities, Columns]]()


@dataclass(frozen=True)
class Seen:
    """The training or the validation examples of one run, group after group.

    Attributes:
        keys: of the groups' names and synsets.
        fingerprints: of whole groups, from a run that recorded nothing else.
        columns: the distinctive ones of a table's tasks.
        header: the names of a table's features and target.
    """

    split: Split
    kind: Kind
    keys: Sequence[str]
    sizes: Sequence[int]
    identities: Identities
    fingerprints: Sequence[str] = ()
    columns: Columns = field(default_factory=lambda: np.empty(0, COLUMN))
    header: Sequence[str] = ()

    @classmethod
    def of(cls, groups: Groups, split: Split, names: Sequence[str]) -> "Seen":
        kind, each = kind_of(groups), _identities(groups, names)
        keys = sorted({key for name in names for key in name_keys(name, groups.synsets)})
        columns = to_record(_columns(groups, names))
        return cls(split, kind, keys, list(map(len, each)), _joined(each, kind), (), columns, _header(groups))

    def find(self, examples: Identities, header: Sequence[str] = ()) -> NDArray[np.int64]:
        """The place here of what each is a copy of, or −1. Under another `header`, a row's cells may have any order."""
        if self.kind == "image":
            return find_images(examples, self.identities)
        return find_rows(examples, self.identities, any_order=list(header) != list(self.header))


@dataclass(frozen=True)
class LeftOut:
    """What is taken from a held-out split.

    Attributes:
        groups: those that go whole.
        examples: in the groups that stay, the places of the examples that go.
        files: the names of those examples, where they are files.
        named: those of `groups` that have nothing but their name in common with what was seen.
    """

    split: Split
    kind: Kind
    by_task: bool = False
    groups: Sequence[str] = ()
    examples: Mapping[str, Sequence[int]] = field(default_factory=dict)
    files: Sequence[str] = ()
    named: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.groups or self.examples)

    def __str__(self) -> str:
        said = f"Left out of the {SPLIT_WORDS[self.split]} tasks, as already seen by name or content: {self.listed()}."
        if self.named:
            one, many = ("task", "tasks") if self.by_task else ("class", "classes")
            which = "Those" if len(self.named) == len(self.groups) else f"Of those, {_some(self.named)}"
            said += (
                f" {which} match by name only, as new {self.kind}s of a seen {one} would. If they are other {many}, "
                "rename them."
            )
        return said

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
            **({"by_name_only": list(self.named)} if self.named else {}),
        }


def overlap(groups: Groups, split: Split, seen: Iterable[Seen], least: int = 1) -> LeftOut:
    """What of a held-out split has been seen. What only validation has seen may validate again.

    A group goes whole if its name or synset was seen, if it is a copy of a group that was, or if leaving out its seen
    examples would leave fewer than `least`.
    """
    kind, names = kind_of(groups), groups.split[split]
    parts = [part for part in seen if part.kind == kind and part.split in EARLIER[split]]
    whole, copies = _copies(groups, names, parts)
    keys = {key for part in parts for key in part.keys}
    known = [name for name in names if keys & name_keys(name, groups.synsets)]
    named = [name for name in known if not (name in whole or name in copies or synset_of(name, groups.synsets))]
    whole.update(known, (name for name, places in copies.items() if len(groups.rows[name]) - len(places) < least))
    examples = {name: places for name, places in copies.items() if name not in whole}
    files = [file for name, places in examples.items() for file in groups.file_names(name, places)]
    return LeftOut(split, kind, _by_task(groups), [name for name in names if name in whole], examples, files, named)


def with_seen_content(groups: Groups, names: Sequence[str], seen: Iterable[Seen]) -> set[str]:
    """Those of the groups that hold anything that was seen, whatever they are called."""
    whole, copies = _copies(groups, names, [part for part in seen if part.kind == kind_of(groups)])
    return whole | copies.keys()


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


def _copies(groups: Groups, names: Sequence[str], seen: Sequence[Seen]) -> tuple[set[str], dict[str, list[int]]]:
    """The groups that are copies of seen ones, and the places of the seen examples in each group that has any.

    A group is a copy if most of its examples were seen, or if it holds most of a group that was. A table's task is one
    already with several distinctive rows of one seen task, or by its columns.
    """
    kind, each, columns = kind_of(groups), _identities(groups, names), _columns(groups, names)
    joined, ends = _joined(each, kind), np.cumsum(list(map(len, each)), dtype=np.int64)
    copies = {name: np.zeros(len(examples), bool) for name, examples in zip(names, each, strict=True)}
    whole: set[str] = set()
    for part in seen:
        sizes = np.array(part.sizes, np.int64)
        owners, found = np.repeat(np.arange(len(sizes)), sizes), part.find(joined, _header(groups))
        copied, same_design = compare_tasks(columns, part.columns)
        likely = found
        if fingerprints := set(part.fingerprints):
            whole.update(name for name in names if groups.fingerprints()[name] in fingerprints)
        if kind == "row":
            copied |= copied_groups(each, part.identities, part.sizes)
            likely = np.where(found >= 0, found, find_rows(joined, part.identities, any_order=True, rare=True))
        for at, (name, end) in enumerate(zip(names, ends, strict=True)):
            own = slice(end - len(copies[name]), end)
            copies[name] |= found[own] >= 0
            sources, counts = _sources(likely[own], owners)
            if copied[at] or (2 * counts > sizes[sources]).any():
                whole.add(name)
            elif _by_task(groups):
                sources, counts = _sources(found[own], owners)
                if set(sources[counts >= _SEVERAL].tolist()).difference(same_design.get(at, ())):
                    whole.add(name)
    whole.update(name for name, mask in copies.items() if 2 * mask.sum() > len(mask))
    return whole, {name: np.flatnonzero(mask).tolist() for name, mask in copies.items() if mask.any()}


def _sources(places: NDArray[np.int64], owners: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The seen groups that own these places, and how many different ones each owns."""
    return np.unique(owners[np.unique(places[places >= 0])], return_counts=True)


def _by_task(groups: Groups) -> bool:
    return isinstance(groups, TableSet) and bool(groups.schema.task)


def _header(groups: Groups) -> list[str]:
    return [*groups.schema.names, groups.schema.target] if isinstance(groups, TableSet) else []


def _identities(groups: Groups, names: Sequence[str]) -> list[Identities]:
    if not isinstance(groups, TableSet):
        return [groups.identities(name) for name in names]
    rows = _identified(groups)[0]
    return [rows[groups.rows[name].start : groups.rows[name].stop] for name in names]


def _columns(groups: Groups, names: Sequence[str]) -> Columns:
    if not isinstance(groups, TableSet):
        return np.empty((len(names), 0), COLUMN)
    numbers = {name: number for number, name in enumerate(groups.rows)}
    return _identified(groups)[1][[numbers[name] for name in names]]


def _identified(table: TableSet) -> tuple[Identities, Columns]:
    """Of the whole table, since that shows what is distinctive."""
    if table not in _tables:
        schema, sizes = table.schema, list(map(len, table.rows.values()))
        answers = [schema.classes[int(at)] for at in table.answers] if schema.classes else table.answers.tolist()
        columns = np.empty((len(sizes), 0), COLUMN)
        if schema.task:
            columns = identify_columns(schema, table.raw_values, table.answers, np.array(sizes))
        _tables[table] = identify_rows(schema, table.raw_values, answers, sizes), columns
    return _tables[table]


def _joined(each: Sequence[Identities], kind: Kind) -> Identities:
    return np.concatenate([np.empty((0, WORDS[kind]), np.int64), *each])


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")
