"""Reading a source that Meta-Dataset's conversion wrote: dataset_spec.json, and a TFRecord file per class."""

import graphlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewstep.data.meta_dataset.records import Records
from fewstep.data.meta_dataset.source import Source
from fewstep.data.stream import Split
from fewstep.errors import FewstepError

SPEC = "dataset_spec.json"
MAX_SPEC_BYTES = 2**23  # ImageNet's, the largest, has 0.3 MB
MAX_LEAVES = 392  # under a node that gives episodes. It is the smallest limit that leaves out no ImageNet class
_KEYS: dict[Split, str] = {"train": "TRAIN", "val": "VALID", "test": "TEST"}


def holds_records(folder: Path) -> bool:
    return (folder / SPEC).is_file() or (folder / "0.tfrecords").is_file()


def read_records(folder: Path) -> Source:
    """Read the source in `folder`. The `path` in its specification is ignored."""
    file, remedy = folder / SPEC, f"Put the {SPEC} that Meta-Dataset's conversion writes in {folder}."
    if not file.is_file():
        raise FewstepError(f"{folder} has records, but no {SPEC}. {remedy}")
    if file.stat().st_size > MAX_SPEC_BYTES:
        raise FewstepError(f"{file} is over {MAX_SPEC_BYTES >> 20} MiB, the limit. {remedy}")
    try:
        source = _source(json.loads(file.read_bytes()), folder)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:100]
        raise FewstepError(
            f"{file} should be JSON with class_names, images_per_class, and one of classes_per_split, "
            f"superclasses_per_split and split_subgraphs ({cause}). {remedy}"
        ) from None
    for number, name in enumerate(source.classes):
        if not (folder / f"{number}.tfrecords").is_file():
            raise FewstepError(f"The records of the class {name!r} are missing. Put {number}.tfrecords in {folder}.")
    return source


def _source(spec: dict[str, Any], folder: Path) -> Source:
    names = [str(spec["class_names"][str(number)]) for number in range(len(spec["class_names"]))]
    if len(set(names)) < len(names):
        names = [f"{number}.{name}" for number, name in enumerate(names)]
    groups: list[list[str]] = []
    if graph := "split_subgraphs" in spec:
        counts = {name: count for key in _KEYS.values() for name, count in spec["images_per_class"][key].items()}
        parts = []
        for key in _KEYS.values():
            leaves, spans = _leaves({node["wn_id"]: node["children_ids"] for node in spec["split_subgraphs"][key]})
            parts.append(leaves)
            groups += spans
        if sorted(itertools.chain(*parts)) != sorted(names):
            raise ValueError("the leaves of its graphs are not its classes")
    else:
        counts = {name: spec["images_per_class"][str(number)] for number, name in enumerate(names)}
        if "superclasses_per_split" in spec:
            sizes = spec["classes_per_superclass"]
            groups = _split_by_lengths(names, [sizes[str(number)] for number in range(len(sizes))])
            runs = _split_by_lengths(groups, [spec["superclasses_per_split"][key] for key in _KEYS.values()])
            parts = [list(itertools.chain(*run)) for run in runs]
        else:
            parts = _split_by_lengths(names, [spec["classes_per_split"][key] for key in _KEYS.values()])
    if any(type(counts[name]) is not int or not 0 < counts[name] < 2**31 for name in names):
        raise ValueError("images_per_class must be whole numbers above 0")
    classes = {name: Records(folder / f"{number}.tfrecords", counts[name]) for number, name in enumerate(names)}
    return Source(classes, dict(zip(_KEYS, parts, strict=True)), groups, whole_groups=graph)


def _split_by_lengths(items: list[Any], lengths: Sequence[int]) -> list[list[Any]]:
    if sum(lengths) != len(items) or min(lengths) < 0:
        raise ValueError(f"its counts add up to {sum(lengths)}, not {len(items)}")
    return [items[end - length : end] for end, length in zip(itertools.accumulate(lengths), lengths, strict=True)]


def _leaves(children: Mapping[str, Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """Return a graph's leaves, and the leaves under each inner node that has at most `MAX_LEAVES`."""
    under: dict[str, set[str] | None] = {}  # None for too many
    for node in graphlib.TopologicalSorter(children).static_order():
        below = [under[child] for child in children[node]]
        joined = set().union(*filter(None, below)) if below else {node}
        under[node] = None if None in below or len(joined) > MAX_LEAVES else joined
    spans = [sorted(span) for node in sorted(children) if children[node] and (span := under[node])]
    return sorted(node for node in children if not children[node]), spans
