"""What a classifier keeps of its examples, so that it can take more without them."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewstep.data.seen import Seen
from fewstep.heads import SVM, Head, Prototypes, Ridge
from fewstep.inputs.format import NearCopies
from fewstep.models.blueprint import strip_prefix

_SAVED_HEADS: dict[str, type[Head]] = {head.__name__: head for head in (Prototypes, Ridge, SVM)}
_NEAR = 0.3  # of the median distance between classes. benchmarks/trials.csv has the trials


@dataclass(frozen=True, kw_only=True)
class KnownExamples:
    """The first six fields have a row for every example.

    Attributes:
        y: class indices, or booleans (examples, labels).
        digests: by which an example is recognised if it comes again.
        trained_on: whether the extractor was trained or tuned on it. Such an example is never held out.
        copies, copy_keys, copy_scale: the fields of their `NearCopies`.
        names: the features of the class names, where those are inputs too.
        method, steps: one of `ADAPT_HEADS` and its steps, or the name of a run's method, whose head is `trained_head`.
        run_examples: hashes of what the source's run was trained on.
        tuned_distances, tuned_groups, tuned_calibration: what the folds of a tuned extractor gave for `Familiarity`,
            and as a factor and an offset on the logits. Those folds cannot be run again without the examples.
    """

    features: Tensor
    y: Tensor
    digests: Tensor
    trained_on: Tensor
    copies: Tensor
    copy_keys: Tensor | None = None
    copy_scale: Sequence[float] = ()
    names: Tensor | None = None
    method: str
    steps: int | None = None
    trained_head: Head | None = None
    run_examples: Sequence[Seen] = ()
    tuned_distances: Tensor | None = None
    tuned_groups: int = 0
    tuned_calibration: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if len(set(map(len, (self.features, self.y, self.digests, self.trained_on, self.copies)))) > 1:
            raise ValueError("the features of its examples do not match their labels")

    def repeats(self, digests: Sequence[int], distinct: bool) -> list[int]:
        """Return the rows of other examples that repeat known ones.

        Unless they are `distinct`, examples can be equal by chance. They are then repeats only if all come again.
        """
        left, rows = Counter(self.digests.tolist()), []
        if not distinct and left - Counter(digests):
            return []
        for row, digest in enumerate(digests):
            if left[digest]:
                left[digest] -= not distinct
                rows.append(row)
        return rows

    def with_copies(self, new: NearCopies, features: Tensor, classes: Tensor) -> NearCopies:
        """Group the known and the new examples together. `features` and `classes` are of both, in that order."""
        old = len(self.copies)
        groups = torch.cat([self.copies, old + new.groups])
        if self.copy_keys is None or new.keys is None:
            return NearCopies(linked_copies(features, classes, groups, old) if self.copy_scale else groups, new.scale)
        keys, first = torch.cat([self.copy_keys, new.keys]), dict[tuple[int, int], int]()
        pairs = enumerate(zip(keys.tolist(), classes.tolist(), strict=True))
        return NearCopies(torch.tensor([first.setdefault(pair, row) for row, pair in pairs]), keys=keys)

    def record_and_tensors(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        tensors = {name: each for name, each in values.items() if isinstance(each, Tensor)}
        record = {name: each for name, each in values.items() if name not in tensors}
        if (head := self.trained_head) is not None:
            settings = {name: getattr(head, name) for name in ("normalize", "c", "delta") if hasattr(head, name)}
            record["trained_head"] = {"name": type(head).__name__, "settings": settings}
            tensors |= {f"head.{name}": each for name, each in head.state_dict().items()}
        record["run_examples"] = [
            {"kind": each.kind, "sizes": each.sizes, "header": each.header} for each in self.run_examples
        ]
        tensors |= {f"run.{at}": torch.tensor(each.identities) for at, each in enumerate(self.run_examples)}
        return record, tensors

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "KnownExamples":
        values = {**record, **{name: each for name, each in tensors.items() if "." not in name}}
        if head := record["trained_head"]:
            values["trained_head"] = _SAVED_HEADS[head["name"]](**head["settings"])
            values["trained_head"].load_state_dict(strip_prefix("head.", tensors))
        parts = enumerate(record["run_examples"])
        values["run_examples"] = [Seen("train", identities=tensors[f"run.{at}"].numpy(), **each) for at, each in parts]
        return cls(**values)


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
