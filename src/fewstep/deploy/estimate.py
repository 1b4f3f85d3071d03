"""The estimate of an adapted model's score, and which examples are independent evidence for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewstep.analysis import cross_validation, label_sets
from fewstep.analysis.cross_validation import (
    FEWEST_LABELS,
    FEWEST_VALUES,
    FITTED_ONLY,
    HeldOut,
    can_estimate,
    count_classes,
    folds,
)


def estimate(held: HeldOut, y: Tensor, groups: Tensor, scale: float = 1.0) -> dict[str, float]:
    """Score held-out predictions, counting each group once. `baseline` is for the mean or the commonest class."""
    if y.is_floating_point():
        constant = cross_validation.held_out(lambda fitted, tested: y[fitted].mean(0).expand(len(tested), 1), y, groups)
        assert constant is not None
        mean, baseline = (
            scale**2 * each.by_group((each.outputs - each.y).square().flatten()).mean().item()
            for each in (held, constant)
        )
        return {"mean": mean, "baseline": baseline}
    labels, mean = held.by_group(held.y).long(), cross_validation.accuracy(held)
    low, high = cross_validation.wilson(mean * len(labels), len(labels))
    return {"mean": mean, "low": low, "high": high, "baseline": int(labels.bincount().max()) / len(labels)}


def estimate_label_sets(held: HeldOut, probabilities: Tensor, at_least_one: bool) -> dict[str, float]:
    """Score held-out sets of labels. An example is right if all its labels are."""
    chosen, count = label_sets.decide(probabilities, at_least_one), len(held.groups.unique())
    mean = float(held.by_group((chosen == held.y).all(1)).mean())
    low, high = cross_validation.wilson(mean * count, count)
    baseline = int(held.y.unique(dim=0, return_counts=True)[1].max()) / len(held.y)
    return {"mean": mean, "low": low, "high": high, "baseline": baseline, "f1": label_sets.f1(chosen, held.y)}


@dataclass(frozen=True)
class Grouping:
    """Which examples must be held out together, and which not at all. Each tensor has a value for every example."""

    y: Tensor
    copies: Tensor  # the row of its first near copy, or its own
    trained_on: Tensor  # whether the extractor was trained or tuned on it
    noun: str  # for one example

    @property
    def groups(self) -> Tensor:
        """The groups for cross-validation. What the extractor was trained on is never held out, nor are its copies."""
        return self.copies.masked_fill(torch.isin(self.copies, self.copies[self.trained_on]), FITTED_ONLY)

    def why_no_estimate(self) -> str | None:
        if can_estimate(self.y, self.groups):
            return None
        if self.y.is_floating_point():
            metric, need = "MSE", f"{FEWEST_VALUES}"
        else:
            metric, need = "accuracy", f"{FEWEST_LABELS} in classes of two or more, from at least half of the classes"
        if can_estimate(self.y, self.copies):
            return (
                f"There is no estimate of {metric}, since the backbone was trained on {int(self.trained_on.sum()):,} "
                f"of these examples. Add new ones: it takes {need}."
            )
        if can_estimate(self.y, torch.arange(len(self.y))):
            return (
                f"There is no estimate of {metric}, since near copies count as one {self.noun}, which leaves "
                f"{len(self.copies.unique()):,}. Add {self.noun}s from other occasions: it takes {need}."
            )
        return f"There are too few examples for an estimate of {metric}: it takes {need}."

    def notes(self) -> list[str]:
        """Say what the estimate counts once, and what it leaves out."""
        notes: list[str] = []
        groups = self.groups
        if not can_estimate(self.y, groups):
            return notes
        tested = folds(self.y, groups) >= 0
        sizes = groups[tested].unique(return_counts=True)[1]
        if (sizes > 1).any():
            notes.append(
                f"{int(sizes[sizes > 1].sum()):,} {self.noun}s look like near copies, in {int((sizes > 1).sum()):,} "
                f"group(s). The estimate holds out each group as a whole, and counts it as one {self.noun}."
            )
        if known := int((groups == FITTED_ONLY).sum()):
            notes.append(
                f"The estimate leaves out {known:,} example(s), since the backbone was trained on them or on copies."
            )
        if not self.y.is_floating_point() and (untested := count_classes(self.y) - count_classes(self.y[tested])):
            notes.append(f"The estimate leaves out {untested:,} class(es) with too few independent examples.")
        return notes
