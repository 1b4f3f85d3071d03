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
from fewstep.data.groups import Groups, assign_splits
from fewstep.data.images.folders import class_key
from fewstep.data.stream import SPLIT_WORDS, SPLITS, Split, TaskStream
from fewstep.errors import FewstepError

log = logging.getLogger("fewstep")

FEW_VALUES = 64  # in one example
REREAD = 64  # examples, to see whether they change


@dataclass(frozen=True)
class _DatasetPool(Pool):
    dataset: Any
    indices: NDArray[np.int64]  # in the data set, of each row

    def draw(self, random: np.random.Generator, classes: NDArray[np.int64], queries: int, shots: int) -> torch.Tensor:
        with randomness.Stream(torch.device("cpu"), int(random.integers(2**32))).active():
            return super().draw(random, classes, queries, shots)

    def totals(self) -> list[float]:
        return [len(rows) for rows in self.rows.values()]  # its values are one draw among many

    def take(self, rows: NDArray[np.int64]) -> torch.Tensor:
        return _stacked(self.dataset[int(index)][0] for index in self.indices[rows.ravel()]).unflatten(0, rows.shape)


class ExampleSet(Groups):
    """Examples of one shape with any hashable labels, held in memory.

    A `Dataset` with a random transform is read afresh for each task, under a seed that the task decides.

    Args:
        x: an array of examples, or with no `labels` a `Dataset` or any iterable of (example, label).
        labels: one for each example.
        split_seed: sets aside a fifth of the classes for validation, and as many for testing.
        held_out: the fewest classes in each of those two.

    Attributes:
        split: the labels under "train", "val" and "test". No class is in two. Labels such as "ann" and "Ann" are
            in the same one, and an example that is in two is left out of the later.
    """

    def __init__(
        self, x: Any, labels: Iterable[Hashable] | None = None, *, split_seed: int = 0, held_out: int = 5
    ) -> None:
        classes: dict[Hashable, list[int]] = defaultdict(list)
        generators = _generators()
        examples, given = pairs(x, labels)
        drew = _generators() != generators
        for index, label in enumerate(given):
            classes[label].append(index)
        by_text = {repr(label): label for label in classes}
        if len(by_text) < len(classes):
            raise FewstepError("Some labels print alike but are not equal, as NaN does. Give each class one label.")
        values, split = _stacked(examples).numpy(force=True), _dealt(by_text, split_seed, held_out)
        kept = _unseen(values, classes, split)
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
        if self._source is None:
            return super().pool(split)
        return _DatasetPool(self.values, self.rows_of(split), self._source, self._indices)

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
        if not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
            raise FewstepError("Without labels, each item must be a pair (example, label).")
        x, labels = [example for example, _ in items], [label for _, label in items]
    examples = list(x.to_numpy() if hasattr(x, "to_numpy") else x)
    arrays = (torch.Tensor, np.ndarray, np.generic)
    plain = [label.tolist() if isinstance(label, arrays) else label for label in labels]
    if len(examples) != len(plain) or not plain:
        raise FewstepError(f"There are {len(examples)} examples and {len(plain)} labels. Give one label for each.")
    if odd := [label for label in plain if not isinstance(label, Hashable)]:
        raise FewstepError(f"A label must be hashable, such as a text or a number, not {odd[0]!r}.")
    return examples, plain


def _dealt(by_text: Mapping[str, Hashable], seed: int, held_out: int) -> dict[Split, list[Hashable]]:
    """Spellings of one name go where the first of them goes."""
    spellings = defaultdict(list)
    for text, label in sorted(by_text.items()):
        spellings[class_key(label) if isinstance(label, str) else label].append(text)
    first = {texts[0]: texts for texts in spellings.values()}
    dealt = assign_splits(first, {}, seed, held_out)
    return {part: [by_text[text] for name in names for text in first[name]] for part, names in dealt.items()}


def _unseen(
    values: NDArray[Any], classes: Mapping[Hashable, list[int]], split: Mapping[Split, list[Hashable]]
) -> dict[Hashable, list[int]]:
    """Each class without the examples of an earlier split, unless those are most of it. Then it goes whole."""
    kept, seen = dict(classes), set[bytes]()
    if values[0].size < FEW_VALUES and not (values % 1 > 0).any():  # a few whole numbers can be equal by chance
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


def _stacked(examples: Iterable[Any]) -> torch.Tensor:
    try:
        values = torch.stack([torch.as_tensor(example) for example in examples])
    except (TypeError, ValueError, RuntimeError) as error:
        raise FewstepError(f"The examples must be arrays or tensors of numbers, all of one shape ({error}).") from None
    return values.to(torch.get_default_dtype()) if values.is_floating_point() else values


def _generators() -> object:
    tensors, others = randomness.capture(torch.device("cpu"))
    return tensors["cpu"].tolist(), others


def _varies(dataset: Any, examples: list[Any]) -> bool:
    """Whether a second reading differs, as it does under a transform with a generator of its own."""
    places = np.linspace(0, len(examples) - 1, REREAD).astype(int).tolist()
    first, second = _stacked(examples[place] for place in places), _stacked(dataset[place][0] for place in places)
    return not np.array_equal(first.numpy(force=True), second.numpy(force=True), equal_nan=True)
