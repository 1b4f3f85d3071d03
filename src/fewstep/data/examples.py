"""Labelled examples from arrays or a `torch.utils.data.Dataset`."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

from fewstep.data.class_tasks import ClassBatches
from fewstep.data.groups import Groups, deal
from fewstep.data.stream import Split, TaskStream
from fewstep.errors import FewstepError


class ExampleSet(Groups):
    """Examples of one shape with any hashable labels, held in memory.

    Args:
        x: an array of examples, or with no `labels` a `Dataset` or any iterable of (example, label).
        labels: one for each example.
        split_seed: sets aside a fifth of the classes for validation, and as many for testing.
        held_out: the fewest classes in each of those two.

    Attributes:
        split: the labels under "train", "val" and "test". No class is in two.
    """

    def __init__(
        self, x: Any, labels: Iterable[Hashable] | None = None, *, split_seed: int = 0, held_out: int = 5
    ) -> None:
        classes = defaultdict(list)
        for example, label in zip(*pairs(x, labels), strict=True):
            classes[label].append(example)
        by_text = {repr(label): label for label in classes}
        if len(by_text) < len(classes):
            raise FewstepError("Some labels print alike but are not equal, as NaN does. Give each class one label.")
        split = {
            part: [by_text[text] for text in texts] for part, texts in deal(by_text, {}, split_seed, held_out).items()
        }
        super().__init__({label: len(examples) for label, examples in classes.items()}, split)
        try:
            values = torch.stack([torch.as_tensor(example) for examples in classes.values() for example in examples])
        except (TypeError, ValueError, RuntimeError) as error:
            raise FewstepError(
                f"The examples must be arrays or tensors of numbers, all of one shape ({error})."
            ) from None
        self._values = (values.to(torch.get_default_dtype()) if values.is_floating_point() else values).numpy(
            force=True
        )

    def tasks(
        self, split: Split, *, ways: int = 5, shots: int = 1, queries: int = 15, seed: int = 0, uneven: bool = False
    ) -> TaskStream:
        """An endless stream of episodes, as `ImageSet.tasks`."""
        return self._tasks(self._pool(split), split, ways, shots, queries, seed, uneven)

    def batches(
        self, split: Split = "train", *, ways: int = 32, shots: int = 1, queries: int = 1, seed: int = 0
    ) -> ClassBatches:
        """For classical training, as `ImageSet.batches`."""
        return self._batches(self._pool(split), split, ways, shots, queries, seed, uneven=False)


def pairs(x: Any, labels: Iterable[Any] | None) -> tuple[list[Any], list[Any]]:
    """The examples, and their labels as plain Python values."""
    if labels is None:
        indexed = isinstance(x, torch.utils.data.Dataset) and not isinstance(x, torch.utils.data.IterableDataset)
        items = [x[index] for index in range(len(x))] if indexed else list(x)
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
