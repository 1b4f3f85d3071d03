"""Class labels: checking them, counting them, and telling a trace how many there are."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from fewstep.errors import FewstepError

MAX_CLASSES = 100_000

_assumed: ContextVar[int | None] = ContextVar("classes", default=None)


def check_labels(labels: Tensor) -> None:
    if labels.is_floating_point() or labels.ndim != 1:
        raise FewstepError(
            f"Class labels must be one whole number per example, not {labels.dtype} of shape {tuple(labels.shape)}."
        )


def class_count(labels: Tensor) -> int:
    """The largest label plus one."""
    check_labels(labels)
    if (assumed := _assumed.get()) is not None:
        return assumed
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= MAX_CLASSES:
        raise FewstepError(
            f"Class labels must be from 0 to {MAX_CLASSES - 1:,}, but these run from {low} to {high}. "
            "Number them with labels.unique(return_inverse=True)."
        )
    return high + 1


def task_classes(support_y: Tensor, query_y: Tensor) -> int:
    """The number of classes, for a learner whose output layer is made from the support set."""
    classes = class_count(support_y)
    if len(present := support_y.unique()) < classes:
        raise FewstepError(
            f"A support set has {len(present)} classes, so its labels must run from 0 to {len(present) - 1}, "
            f"not to {classes - 1}. Number each task's classes afresh."
        )
    if not (known := torch.isin(query_y, support_y) | (query_y < 0)).all():
        raise FewstepError(
            f"A query has the label {int(query_y[~known][0])}, and no support example does. "
            "A head knows only the classes that it is fitted to."
        )
    return classes


@contextlib.contextmanager
def assuming(classes: int | None) -> Iterator[None]:
    """Have `class_count` return `classes` without reading the labels, which hold no values in a trace."""
    token = _assumed.set(classes)
    try:
        yield
    finally:
        _assumed.reset(token)


def holds_values(tensor: Tensor) -> bool:
    """Whether the tensor's values can be read. In a trace they cannot, so checks of them are skipped."""
    return not isinstance(tensor, torch._subclasses.FakeTensor)  # noqa: SLF001


def interleaved(labels: Tensor) -> Tensor:
    """Return an order of the examples: the first of each class, then the second of each, and so on."""
    earlier_of_its_class = (labels[:, None] == labels).tril(-1).sum(1)
    return earlier_of_its_class.argsort(stable=True)
