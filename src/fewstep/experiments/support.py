"""The labelled examples that a model is adapted to."""

import hashlib
import logging
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewstep.deploy.model import Inputs
from fewstep.deploy.rows import Rows

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Support:
    inputs: Inputs
    values: NDArray[Any]  # may be on disk
    kept: list[int]  # the rows of `values` in use
    names: list[str]  # of those
    answers: list[Any]
    numeric: bool = False
    thumbnails: NDArray[np.uint8] | None = None  # of images: (rows of `values`, 3, 32, 32), the same for every model

    @property
    def units(self) -> tuple[float, float]:
        """The offset and the scale of numeric answers. Only a table's tasks were trained about their mean."""
        assert isinstance(self.inputs, Rows) and self.inputs.schema.target_scale is not None
        return float(np.mean(self.answers)) if self.inputs.schema.task else 0.0, self.inputs.schema.target_scale

    def x(self, rows: Iterable[int]) -> Tensor:
        """As the network takes them."""
        return self.inputs.encoder()(self.inputs.tensor(self.values[[self.kept[row] for row in rows]]))

    def batches(self) -> Iterable[Tensor]:
        size, count = self.inputs.batch_size, len(self.kept)
        return (self.x(range(start, min(start + size, count))) for start in range(0, count, size))

    def labels(self, classes: Sequence[Hashable]) -> Tensor:
        number = {label: at for at, label in enumerate(classes)}
        return torch.tensor([number[label] for label in self.answers])


def without_copies(support: Support) -> Support:
    """A copy would be tested against itself, and flatter the estimate."""
    first: dict[Hashable, int] = {}
    for row, label in enumerate(support.answers):
        first.setdefault((hashlib.sha256(support.values[row].tobytes()).digest(), label), row)
    kept = list(first.values())
    if copies := sorted(set(support.kept) - set(kept)):
        log.warning("Leaving out %d example(s) that repeat another, such as %s.", len(copies), support.names[copies[0]])
    return replace(
        support, kept=kept, names=[support.names[r] for r in kept], answers=[support.answers[r] for r in kept]
    )
