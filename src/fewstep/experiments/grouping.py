"""Which examples of a support set are independent evidence, and what the user is told of the others."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewstep.analysis.cross_validation import FEWEST_LABELS, FEWEST_VALUES, FITTED_ONLY, can_estimate, folds
from fewstep.experiments.leaks import seen_by
from fewstep.experiments.runs import Run
from fewstep.inputs.support import Support


@dataclass(frozen=True)
class Grouping:
    """Each field has a value for every example."""

    y: Tensor
    copies: Tensor  # the row of its first near copy, or its own
    trained_on: Tensor  # whether the run was trained on it

    @classmethod
    def of(cls, support: Support, y: Tensor, run: Run | None) -> "Grouping":
        seen = [part for part in seen_by(run) if part.split == "train"] if run else []
        trained_on = torch.from_numpy(support.format.find_seen(support, seen))
        return cls(y, support.format.near_copies(support, y), trained_on)

    @property
    def groups(self) -> Tensor:
        """For cross-validation. What the run was trained on is never held out, and neither are its near copies."""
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
                f"There is no estimate of {metric}, since the run was trained on {int(self.trained_on.sum()):,} of "
                f"these examples. Add new ones: it takes {need}."
            )
        if can_estimate(self.y, torch.arange(len(self.y))):
            return (
                f"There is no estimate of {metric}, since near copies count as one image, which leaves "
                f"{len(self.copies.unique()):,}. Add images from other occasions: it takes {need}."
            )
        return f"There are too few examples for an estimate of {metric}: it takes {need}."

    def notes(self) -> list[str]:
        """What an estimate counts once, and what it leaves out."""
        notes: list[str] = []
        groups = self.groups
        if not can_estimate(self.y, groups):
            return notes
        tested = folds(self.y, groups) >= 0
        sizes = groups[tested].unique(return_counts=True)[1]
        if (sizes > 1).any():
            notes.append(
                f"{int(sizes[sizes > 1].sum()):,} images look like near copies, in {int((sizes > 1).sum()):,} "
                "group(s). The estimate holds out each group as a whole, and counts it as one image."
            )
        if known := int((groups == FITTED_ONLY).sum()):
            notes.append(
                f"The estimate leaves out {known:,} example(s), since the run was trained on them or on near copies."
            )
        if not self.y.is_floating_point() and (untested := len(self.y.unique()) - len(self.y[tested].unique())):
            notes.append(f"The estimate leaves out {untested:,} class(es) with too few independent examples.")
        return notes
