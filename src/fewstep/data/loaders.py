"""Tasks from a DataLoader, which stacks several into one item unless its batch size is None."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from fewstep.data.episode import Episode, Stacked


def unstacked(tasks: Iterable[Any]) -> Iterator[Any]:
    """One task after another. A loader with a `collate_fn` of its own is taken to build one task with it."""
    stacking = isinstance(tasks, DataLoader) and tasks.batch_sampler is not None and tasks.collate_fn is default_collate
    for item in tasks:
        if isinstance(item, Stacked) or (stacking and _is_four_tensors(item)):
            yield from map(Episode, *item)
        else:
            yield item


def _is_four_tensors(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 4 and all(isinstance(part, Tensor) for part in item)


def _collate(episodes: Sequence[Episode], **_: object) -> Stacked:
    return Stacked(*(default_collate(list(parts)) for parts in zip(*episodes, strict=True)))


# PyTorch's way to extend `default_collate`. A stack is then known for one even behind `iter` or `itertools.cycle`.
default_collate_fn_map[Episode] = _collate
