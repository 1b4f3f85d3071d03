"""Applying a function to each task of a batch, while the engine decides where and how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from fewstep.randomness import Stream

T = TypeVar("T")
TaskArguments = Sequence[tuple[Any, ...]]  # one tuple for each task


def _local_total(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors


@dataclass(frozen=True)
class Batch:
    """The tasks of one update or evaluation, of which this process may hold some, or none.

    Attributes:
        size: how many there are in all processes.
        streams: a random stream for each that is held here. With none, they draw from the global generators.
        total: sums tensors over the processes. Each process calls it as often as the others, with the same shapes.
        mapper: the engine's way to do `each`. It gives None where it has nothing faster than a loop.
    """

    size: int
    streams: Sequence[Stream] = ()
    total: Callable[[Sequence[Tensor]], Sequence[Tensor]] = _local_total
    mapper: Callable[[Callable[..., Any], TaskArguments, Sequence[Stream]], list[Any] | None] | None = None

    def each(self, function: Callable[..., T], rows: TaskArguments) -> list[T]:
        """Return `function(*row)` for each task held here. It is a learner's method, from tensors to tensors."""
        if self.mapper is not None and rows and (results := self.mapper(function, rows, self.streams)) is not None:
            return results
        if not self.streams:
            return [function(*row) for row in rows]
        results = []
        for row, stream in zip(rows, self.streams, strict=True):
            with stream.active():
                results.append(function(*row))
        return results
