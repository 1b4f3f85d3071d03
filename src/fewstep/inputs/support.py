"""The labelled examples that a model is adapted to."""

import itertools
import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewstep.errors import FewstepError
from fewstep.inputs.format import InputFormat

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Support:
    """A support set, as `InputFormat.read_support` returns it.

    Attributes:
        format: what the adapted model will read its inputs with.
        values: one array for each example that was read. It may be mapped from disk.
        names: what messages call each example in use.
        labels: the class or the number of each example in use.
        target_scale: what numeric labels are divided by before fitting. None for classes.
        centred: whether their mean is subtracted first.
        signatures: for each of `values`, what the format recognises it by, such as an image's thumbnail.
        kept: the indices of the `values` in use, if not all are.
        distinct: whether equal examples are copies, and not equal by chance. `without_copies` sets it.
        several: whether each of the `labels` is a tuple of any number of labels.
        texts: for each of `values`, the text that it was made from.
    """

    format: InputFormat
    values: NDArray[Any]
    names: list[str]
    labels: list[Any]
    target_scale: float | None = None
    centred: bool = False
    signatures: NDArray[Any] | None = None
    kept: list[int] | None = None
    distinct: bool = False
    several: bool = False
    texts: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.names)

    @property
    def indices(self) -> NDArray[np.int64]:
        """The index in `values` of each example in use."""
        return np.arange(len(self)) if self.kept is None else np.array(self.kept, np.int64)

    @property
    def target_offset(self) -> float:
        return float(np.mean(self.labels)) if self.centred else 0.0

    def targets(self, shared: Sequence[Hashable] = ()) -> tuple[list[Hashable] | None, Tensor]:
        """Return the classes and each example's index among them, or None and the scaled numbers (examples, 1).

        The classes are the `shared` ones if those include every label.
        """
        if self.target_scale is not None:
            values = torch.tensor(self.labels, dtype=torch.float64) - self.target_offset
            if not self.centred and is_too_coarse(typical := float(values.median()), self.target_scale):
                raise FewstepError(
                    f"The targets are about {typical:.3g}, and the run's varied by about {self.target_scale:.3g}, "
                    "which float32 cannot tell apart there. Subtract their offset."
                )
            return None, (values / self.target_scale).float()[:, None]
        return class_targets(self.labels, self.several, shared)

    def encoded(self, rows: Iterable[int]) -> Tensor:
        """Return these examples as the extractor takes them."""
        values = self.format.stack(list(self.values[self.indices[list(rows)]]))
        return self.format.encoder()(self.format.tensor(values))

    def batches(self) -> Iterator[Tensor]:
        size, count = self.format.batch_size, len(self)
        return (self.encoded(range(start, min(start + size, count))) for start in range(0, count, size))

    def subset(self, rows: Sequence[int]) -> "Support":
        names, labels = [self.names[row] for row in rows], [self.labels[row] for row in rows]
        return replace(self, kept=self.indices[list(rows)].tolist(), names=names, labels=labels)

    def without_copies(self) -> "Support":
        """Leave out the examples that repeat another exactly, since each would be tested against itself."""
        first, support = dict[Hashable, int](), replace(self, distinct=True)
        for row, key in enumerate(zip(self.format.digests(support).tolist(), self.labels, strict=True)):
            first.setdefault(key, row)
        if copies := sorted(set(range(len(self))) - set(first.values())):
            log.warning(
                "Leaving out %d example(s) that repeat another, such as %s.", len(copies), self.names[copies[0]]
            )
        return support.subset(list(first.values()))


def class_targets(
    labels: Sequence[Any], several: bool, shared: Sequence[Hashable] = (), first: Sequence[Hashable] = ()
) -> tuple[list[Hashable], Tensor]:
    """Return the classes and each label's index among them, or for `several` labels booleans (examples, classes).

    The classes are the `shared` ones if those include every label. They start with the `first` ones in any case.
    """
    classes: list[Any] = list(dict.fromkeys(itertools.chain.from_iterable(labels) if several else labels))
    if classes and set(classes) <= set(shared):
        classes = list(shared)
    elif all(isinstance(label, str) for label in classes) or all(isinstance(label, int) for label in classes):
        classes.sort()
    classes = list(dict.fromkeys([*first, *classes]))
    if len(classes) < 2:
        only = f"are of the class {classes[0]!r}" if classes else "have no label"
        raise FewstepError(f"All the examples {only}. Add at least one other class.")
    index = {label: place for place, label in enumerate(classes)}
    if not several:
        return classes, torch.tensor([index[label] for label in labels])
    members = np.zeros((len(labels), len(classes)), bool)
    for row, each in enumerate(labels):
        members[row, [index[label] for label in each]] = True
    return classes, torch.from_numpy(members)


def is_too_coarse(value: float, spread: float) -> bool:
    """Whether float32's steps near `value` are over a tenth of `spread`."""
    return float(np.spacing(np.float32(abs(value)))) > 0.1 * spread
