"""Deciding, calibrating and scoring predictions of several labels. Targets are booleans (examples, labels)."""

import torch
from torch import Tensor

from fewstep.heads.logistic import minimise_log_loss


def decide(probabilities: Tensor, at_least_one: bool) -> Tensor:
    """Choose the labels that are likelier than not. With `at_least_one`, the likeliest is always among them."""
    chosen = probabilities >= 0.5
    return chosen.scatter(1, probabilities.argmax(1, keepdim=True), True) if at_least_one else chosen


def platt_scaling(logits: Tensor, y: Tensor) -> tuple[float, float]:
    """Find the factor and the offset on all logits that make held-out labels likeliest, with Platt's soft targets."""
    present, absent, spread = int(y.sum()), int((~y).sum()), float(logits.std()) or 1.0
    targets = torch.where(y, (present + 1) / (present + 2), 1 / (absent + 2)).double().view(-1, 1)
    design = torch.stack([logits.double().flatten() / spread, torch.ones(y.numel()).double()], 1)
    penalties = torch.full((2,), 1e-3).double()
    factor, offset = minimise_log_loss(design, targets, design[:, 1], penalties, separate=True)[:, 0].tolist()
    return max(factor, 1e-3) / spread, offset


def f1(chosen: Tensor, y: Tensor) -> float:
    """The harmonic mean of precision and recall, over all labels together."""
    return 2 * int((chosen & y).sum()) / max(1, int(chosen.sum() + y.sum()))
