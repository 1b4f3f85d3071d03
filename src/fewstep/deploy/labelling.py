"""Reading labelled examples whose labels may be several for each, and numbering their classes."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fewstep.data.images.folders import class_key
from fewstep.data.label_sets import holds_sets, python_sets, written_sets
from fewstep.errors import FewstepError, option
from fewstep.inputs.support import Support


def read_with_label_sets(
    read: Callable[[Any, Iterable[Any] | None], Support],
    examples: Any,
    labels: Any,
    separator: str | None,
    known: Sequence[Hashable] = (),
    several: bool = False,
) -> Support:
    """Read examples with a format's `read`, which knows of one label each, and mark any that have sets of labels.

    A model that exists gives its `known` classes, and says whether it has `several` labels for an input.
    """
    if isinstance(examples, str | os.PathLike) and labels is not None:
        raise FewstepError(
            f"{examples} holds its own labels. Leave out `labels`, or give a list of examples with them."
        )
    are_pairs = isinstance(examples, list) and all(isinstance(each, tuple) and len(each) == 2 for each in examples)
    if labels is None and are_pairs and holds_sets([label for _, label in examples], several):
        examples, labels = (list(each) for each in zip(*examples, strict=True))
    if labels is not None and not hasattr(labels, "shape"):
        labels = list(labels)
    if labels is not None and len(getattr(labels, "shape", [0])) == 1 and holds_sets(list(labels), several):
        given = python_sets(list(labels), known)
        names = {frozenset(each): str(list(each)) for each in given}  # stand in for the sets while reading
        support, by_name = read(examples, [names[frozenset(each)] for each in given]), {str(list(s)): s for s in given}
        return replace(support, labels=[by_name[name] for name in support.labels], several=True)
    support = read(examples, labels)
    if support.target_scale is not None:
        if separator:
            raise FewstepError(f"The labels are numbers to predict. Leave out {option('separator')}.")
        return support
    sets = written_sets(support.labels, separator, known)
    return support if sets is None else replace(support, labels=sets, several=True)


def spelt_as(classes: Sequence[Hashable], support: Support) -> Support:
    """Give each label the spelling of the class that it names, if it names one: 7 for "7", and "cat" for "Cat"."""
    exact, keys = set(classes), [class_key(str(each)) for each in classes]
    by_key = {key: each for key, each in zip(keys, classes, strict=True) if keys.count(key) == 1}

    def spelt(label: Hashable) -> Hashable:
        return label if label in exact else by_key.get(class_key(str(label)), label)

    labels = [tuple(map(spelt, each)) if support.several else spelt(each) for each in support.labels]
    return replace(support, labels=labels)


def labels_of(classes: Sequence[Hashable], y: Tensor) -> list[Any]:
    """Turn targets back into labels, or into tuples of them."""
    if y.ndim == 1:
        return [classes[at] for at in y.tolist()]
    return [tuple(label for label, has in zip(classes, row, strict=True) if has) for row in y.tolist()]


def one_class_each(y: Tensor) -> Tensor:
    """Number the distinct sets of labels, for what takes one class for each example."""
    return y.unique(dim=0, return_inverse=True)[1] if y.dtype == torch.bool else y
