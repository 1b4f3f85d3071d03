"""Labelled examples from arrays or a `torch.utils.data.Dataset`."""

import hashlib
import logging
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep import randomness
from fewstep.data.class_tasks import ClassBatches, Pool
from fewstep.data.episode import Inputs, count_examples, map_tensors, take_examples, tensors_in, with_tensors
from fewstep.data.groups import Groups, assign_splits
from fewstep.data.images.folders import class_key
from fewstep.data.stream import SPLIT_WORDS, SPLITS, Split, TaskStream
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

FEW_VALUES = 64  # examples of fewer whole numbers than this can be equal by chance
REREAD = 64  # how many examples are read a second time, to see whether they change
LABEL_KEYS = frozenset({"label", "labels"})

_ONE_SHAPE = "The examples must be arrays or tensors of numbers, all of one shape"


@dataclass(frozen=True)
class _RecordPool(Pool):
    """A pool of dicts or tuples. `values` is a structured array with one field for each tensor."""

    structure: Inputs

    def totals(self) -> list[float]:
        return [total for field in _fields(self.values) for total in Pool(field, self.rows).totals()]

    def take(self, rows: NDArray[np.int64]) -> Inputs:
        return with_tensors(self.structure, (torch.from_numpy(field.copy()) for field in _fields(self.values[rows])))


@dataclass(frozen=True)
class _DatasetPool(Pool):
    """A pool that reads each task's examples from a Dataset again, under a seed that the task decides."""

    dataset: Any
    indices: NDArray[np.int64]  # in the data set, of each row

    def draw(self, random: np.random.Generator, classes: NDArray[np.int64], queries: int, shots: int) -> Inputs:
        with randomness.Stream(torch.device("cpu"), int(random.integers(2**32))).active():
            return super().draw(random, classes, queries, shots)

    def totals(self) -> list[float]:
        return [len(rows) for rows in self.rows.values()]  # its values are one draw among many

    def take(self, rows: NDArray[np.int64]) -> Inputs:
        x = _stacked(_as_pair(self.dataset[int(index)])[0] for index in self.indices[rows.ravel()])
        return map_tensors(lambda tensor: tensor.unflatten(0, rows.shape), x)


class ExampleSet(Groups):
    """Examples of one shape with any hashable labels, held in memory.

    An example is an array, or a dict or tuple of arrays. Pad texts to one length when you tokenize them.
    A `Dataset` with a random transform is read afresh for each task, under a seed that the task decides.

    Args:
        x: an array or a list of examples, or a dict of arrays such as a tokenizer returns. With no `labels`, it is a
            `Dataset` or any iterable of (example, label), or of dicts with the key "label" or "labels".
        labels: one for each example.
        split_seed: sets aside a fifth of the classes for validation, and as many for testing.
        held_out: the fewest classes in each of those two.

    Attributes:
        split: the labels under "train", "val" and "test". No class is in two. Labels such as "ann" and "Ann" are
            in the same one, and an example that is in two is left out of the later.

    Examples:
        >>> x = {"tokens": torch.arange(90).view(30, 3), "mask": torch.ones(30, 3)}
        >>> task = ExampleSet(x, list(range(15)) * 2).tasks("train", ways=5, shots=1, queries=1).task_at(0)
        >>> task.support_x["tokens"].shape
        torch.Size([5, 3])
    """

    def __init__(
        self, x: Any, labels: Iterable[Hashable] | None = None, *, split_seed: int = 0, held_out: int = 5
    ) -> None:
        classes: dict[Hashable, list[int]] = defaultdict(list)
        random_state = _random_state()
        x = _as_rows(x) if isinstance(x, Mapping) else x
        examples, given = pairs(x, labels)
        drew = _random_state() != random_state
        for index, label in enumerate(given):
            classes[label].append(index)
        by_text = {repr(label): label for label in classes}
        if len(by_text) < len(classes):
            raise FewstepError("Some labels print alike but are not equal, as NaN does. Give each class one label.")
        stacked = _stacked(examples)
        values, split = _as_array(stacked), _split_labels(by_text, split_seed, held_out)
        self._structure = map_tensors(lambda _: None, stacked)  # None for plain arrays
        kept = _without_copies(values, classes, split)
        split = {part: [label for label in names if label in kept] for part, names in split.items()}
        super().__init__({label: len(indices) for label, indices in kept.items()}, split)
        self._indices = np.array([index for indices in kept.values() for index in indices])
        self.values = values[self._indices]
        self._source = x if labels is None and _is_indexed(x) and (drew or _varies(x, examples)) else None
        if drew and self._source is None and isinstance(x, torch.utils.data.Dataset):
            raise FewstepError(
                "This IterableDataset draws random numbers and is read only once, which would freeze a random "
                "transform. Give a Dataset with __len__ and __getitem__, or list(dataset) to keep one draw."
            )

    def pool(self, split: Split) -> Pool:
        if self._source is not None:
            return _DatasetPool(self.values, self.rows_of(split), self._source, self._indices)
        if self._structure is not None:
            return _RecordPool(self.values, self.rows_of(split), self._structure)
        return super().pool(split)

    def tasks(
        self, split: Split, *, ways: int = 5, shots: int = 1, queries: int = 15, seed: int = 0, uneven: bool = False
    ) -> TaskStream:
        """An endless stream of episodes, as `ImageSet.tasks`."""
        return self.class_tasks(self.pool(split), split, ways, shots, queries, seed, uneven)

    def batches(
        self, split: Split = "train", *, ways: int = 32, shots: int = 1, queries: int = 1, seed: int = 0
    ) -> ClassBatches:
        """For classical training, as `ImageSet.batches`."""
        return self.class_batches(self.pool(split), split, ways, shots, queries, seed, uneven=False)


def pairs(x: Any, labels: Iterable[Any] | None) -> tuple[list[Any], list[Any]]:
    """The examples, and their labels as plain Python values."""
    if labels is None:
        items = [x[index] for index in range(len(x))] if _is_indexed(x) else list(x)
        items = list(map(_as_pair, items))
        x, labels = [example for example, _ in items], [label for _, label in items]
    examples = list(x.to_numpy() if hasattr(x, "to_numpy") else x)
    arrays = (torch.Tensor, np.ndarray, np.generic)
    plain = [label.tolist() if isinstance(label, arrays) else label for label in labels]
    if len(examples) != len(plain) or not plain:
        raise FewstepError(f"There are {len(examples)} examples and {len(plain)} labels. Give one label for each.")
    if odd := [label for label in plain if not isinstance(label, Hashable)]:
        raise FewstepError(f"A label must be hashable, such as a text or a number, not {odd[0]!r}.")
    return examples, plain


def _split_labels(by_text: Mapping[str, Hashable], seed: int, held_out: int) -> dict[Split, list[Hashable]]:
    """Assign each label to a split. Labels that are spellings of one name go to the same split."""
    spellings = defaultdict(list)
    for text, label in sorted(by_text.items()):
        spellings[class_key(label) if isinstance(label, str) else label].append(text)
    first = {texts[0]: texts for texts in spellings.values()}
    assigned = assign_splits(first, {}, seed, held_out)
    return {part: [by_text[text] for name in names for text in first[name]] for part, names in assigned.items()}


def _without_copies(
    values: NDArray[Any], classes: Mapping[Hashable, list[int]], split: Mapping[Split, list[Hashable]]
) -> dict[Hashable, list[int]]:
    """Remove the examples that an earlier split also has. A class that loses most of its examples is removed."""
    kept, seen = dict(classes), set[bytes]()
    fields = _fields(values)
    if sum(field[0].size for field in fields) < FEW_VALUES and not any((field % 1 > 0).any() for field in fields):
        return kept
    for part in SPLITS:
        digests = {index: hashlib.sha256(values[index].tobytes()).digest() for c in split[part] for index in classes[c]}
        for label in split[part]:
            kept[label] = [index for index in classes[label] if digests[index] not in seen]
            if 2 * len(kept[label]) < len(classes[label]):
                del kept[label]
        if fewer := [label for label in split[part] if kept.get(label) != classes[label]]:
            count = sum(len(classes[label]) - len(kept.get(label, ())) for label in fewer)
            text = "Leaving out %d %s example(s) of the classes %s, because an earlier split has the same examples."
            log.warning(text, count, SPLIT_WORDS[part], textwrap.shorten(", ".join(map(repr, fewer)), 200))
        seen.update(digests.values())
    return kept


def _is_indexed(x: object) -> bool:
    is_dataset = isinstance(x, torch.utils.data.Dataset) or not isinstance(x, Iterable)
    return is_dataset and isinstance(x, Sized) and not isinstance(x, torch.utils.data.IterableDataset)


def _as_pair(item: Any) -> tuple[Any, Any]:
    """Split an item of a data set into its example and its label."""
    if isinstance(item, Mapping) and len(keys := LABEL_KEYS.intersection(item)) == 1:
        return {key: value for key, value in item.items() if key not in keys}, item[min(keys)]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise FewstepError(
            "Without labels, each item must be a pair (example, label), or a dict with the key 'label' or 'labels'."
        )
    return item[0], item[1]


def _as_rows(columns: Mapping[Any, Any]) -> list[Inputs]:
    """Turn a dict of arrays into a list with one dict for each example."""
    x = _as_tensors(columns)
    if len(lengths := {tensor.shape[:1] for tensor in tensors_in(x)}) != 1 or () in lengths:
        raise FewstepError("The dict's arrays must have the same number of examples along their first dimension.")
    return [take_examples(x, index) for index in range(count_examples(x))]


def _as_tensors(value: Any, where: str = "") -> Inputs:
    """Convert the arrays in an example. A sequence of numbers is one tensor, and a sequence of arrays is several."""
    if isinstance(value, Mapping):
        return {key: _as_tensors(part, f" in {key!r}") for key, part in value.items()}
    if isinstance(value, tuple | list) and any(
        isinstance(part, Mapping) or (getattr(part, "ndim", 0) and (isinstance(value, tuple) or torch.is_tensor(part)))
        for part in value
    ):
        parts = [_as_tensors(part, where) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FewstepError(f"{_ONE_SHAPE} ({error}{where}).") from None


def _stacked(examples: Iterable[Any]) -> Inputs:
    first, *others = map(_as_tensors, examples)
    for other in others:
        if not tensors_in(first) or _shapes(other) != _shapes(first):
            raise FewstepError(f"{_ONE_SHAPE}, not {_shapes(first)} and {_shapes(other)}. Pad or resize them.")
    stacked = map_tensors(lambda *tensors: torch.stack(tensors), first, *others)
    return map_tensors(lambda t: t.to(torch.get_default_dtype()) if t.is_floating_point() else t, stacked)


def _shapes(example: Inputs) -> object:
    return map_tensors(lambda tensor: list(tensor.shape), example)


def _as_array(x: Inputs) -> NDArray[Any]:
    """One row for each example. The tensors of dicts and tuples become the fields of a structured array."""
    arrays = [tensor.numpy(force=True) for tensor in tensors_in(x)]
    if isinstance(x, torch.Tensor):
        return arrays[0]
    records = np.empty(len(arrays[0]), [(f"f{index}", a.dtype, a.shape[1:]) for index, a in enumerate(arrays)])
    for field, array in zip(_fields(records), arrays, strict=True):
        field[...] = array
    return records


def _fields(values: NDArray[Any]) -> list[NDArray[Any]]:
    return [values[name] for name in values.dtype.names] if values.dtype.names else [values]


def _random_state() -> object:
    tensors, others = randomness.capture(torch.device("cpu"))
    return tensors["cpu"].tolist(), others


def _varies(dataset: Any, examples: list[Any]) -> bool:
    """Whether a second reading differs, as it does under a transform with a generator of its own."""
    places = np.linspace(0, len(examples) - 1, REREAD).astype(int).tolist()
    first = _stacked(examples[place] for place in places)
    second = _stacked(_as_pair(dataset[place])[0] for place in places)
    return _as_array(first).tobytes() != _as_array(second).tobytes()
