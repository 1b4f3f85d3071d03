"""What a classifier keeps of its examples, so that it can take more without them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewstep.heads import SVM, Head, Prototypes, Ridge

_SAVED_HEADS: dict[str, type[Head]] = {head.__name__: head for head in (Prototypes, Ridge, SVM)}
_NEAR = 0.3  # of the median distance between classes. benchmarks/trials.csv has the trials


@dataclass(frozen=True)
class KnownExamples:
    """Each tensor has a row for every example, except for `names`.

    Attributes:
        y: class indices, or booleans (examples, labels).
        digests: by which an example is recognised if it comes again, or 0 where examples can be equal by chance.
        copies: the row of the first of its near copies.
        trained_on: whether the extractor was trained or tuned on it. Such an example is never held out.
        names: the features of the class names, where those are inputs too.
        method: one of `ADAPT_HEADS`, or the name of a run's method, whose head is `trained_head`.
        copy_scale: what near copies were measured against.
    """

    features: Tensor
    y: Tensor
    digests: Tensor
    copies: Tensor
    trained_on: Tensor
    names: Tensor | None
    method: str
    steps: int | None = None
    trained_head: Head | None = None
    copy_scale: tuple[float, ...] = ()

    def record_and_tensors(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        tensors = {name: each for name, each in values.items() if isinstance(each, Tensor)}
        record: dict[str, Any] = {
            "method": self.method,
            "steps": self.steps,
            "copy_scale": self.copy_scale,
            "head": None,
        }
        if (head := self.trained_head) is not None:
            settings = {name: getattr(head, name) for name in ("normalize", "c", "delta") if hasattr(head, name)}
            record["head"] = {"name": type(head).__name__, "settings": settings}
            tensors |= {f"head.{name}": each for name, each in head.state_dict().items()}
        return record, tensors

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "KnownExamples":
        head = record["head"] and _SAVED_HEADS[record["head"]["name"]](**record["head"]["settings"])
        if head is not None:
            head.load_state_dict({name[5:]: each for name, each in tensors.items() if name.startswith("head.")})
        each = [tensors[name] for name in ("features", "y", "digests", "copies", "trained_on")]
        if len(set(map(len, each))) > 1:
            raise ValueError("the features of its examples do not match their labels")
        features, y, digests, copies, trained_on = each
        settings = record["method"], record["steps"], head, tuple(record["copy_scale"])
        return cls(features, y, digests, copies, trained_on, tensors.get("names"), *settings)


def can_save(head: Head) -> bool:
    return type(head) in _SAVED_HEADS.values()


def linked_copies(features: Tensor, classes: Tensor, copies: Tensor, old: int, near: float = _NEAR) -> Tensor:
    """Join the groups of later examples to those of the first `old`, where their features are nearly the same.

    Only features are left of the old ones, so the format's own way of finding near copies cannot be used.
    """
    sample = torch.linspace(0, len(features) - 1, min(len(features), 256)).long()
    between = torch.cdist(features[sample], features[sample])[classes[sample, None] != classes[sample]]
    copies, limit = copies.clone(), near * between.median()
    for row in range(old, len(features)):
        own = (classes[:old] == classes[row]).nonzero()[:, 0]
        joined = copies[torch.cat([own[(features[own] - features[row]).norm(dim=1) < limit], torch.tensor([row])])]
        copies[torch.isin(copies, joined)] = joined.min()
    return copies
