"""The forms of prior that an ensemble holds, and where each starts."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewstep.heads.gaussian_process.ensemble import Ensemble
from fewstep.training.priors.groups import GroupedRows

FOLDS = 4  # each family has a member for each
_OFF = -15.0  # the logarithm of a size that training cannot raise to any effect
_MOST_FEATURES_FOR_A_LINE = 1000


class Family(NamedTuple):
    """The simpler families do better with few groups."""

    intercept_only: bool = False  # groups differ by a constant, and in nothing else
    network: bool = False
    logarithm: bool = False  # it models the logarithm of the target
    credit: float = 1.0  # its weight, where all predict equally well


FAMILIES = (
    Family(intercept_only=True),
    Family(),
    Family(network=True),
    Family(network=True, logarithm=True, credit=0.5),
)


def member_count(positive_target: bool) -> int:
    return FOLDS * (len(FAMILIES) if positive_target else len(FAMILIES) - 1)


@torch.no_grad()
def initialize(ensemble: Ensemble, rows: GroupedRows) -> None:
    """Give each member its family's form, and start the sizes of its parts from the data's."""
    prior, features = ensemble.prior, rows.x.shape[1]
    squares, is_level = rows.x.square().mean(0), torch.arange(features) >= features - rows.levels
    ensemble.squares.copy_(torch.stack([squares * ~is_level, squares * is_level], 1))
    constant = rows.within(rows.x).square().mean(0) <= 0.05 * rows.x.var(0)
    if rows.classes:
        prior.log_effects.sub_(0.5)
    for members, family in zip(torch.arange(len(ensemble.weights)).split(FOLDS), FAMILIES, strict=False):
        if not family.network:
            prior.uses_network[members] = 0
            # A feature that is constant within groups has one value for each to learn from, and is easy to overfit.
            prior.gates[members] = torch.where(constant, 0.2, 1.0).double()
            prior.log_effects[members, 0, 1 : 1 + features] -= 3 * constant
        if family.intercept_only:
            prior.gates[members] = 0
            prior.log_spreads[members] = prior.log_spreads.new_tensor([_OFF, _OFF, 0])
            prior.log_effects[members, 0, 1:] = _OFF
        if family.logarithm:
            _take_logarithm(ensemble, members, rows)
        if not rows.classes:
            _scale_target(ensemble, members, rows)


def _take_logarithm(ensemble: Ensemble, members: Tensor, rows: GroupedRows) -> None:
    """A target with zeros is shifted first. Only such a target, or a skewed one, is kept from falling below 0."""
    y = rows.y - rows.zero
    positive = y[y > 1e-9].numpy()
    shift = 0.0 if len(positive) == len(y) else float(np.quantile(positive, 0.1)) if len(positive) else 1.0
    ensemble.warps[members, :3] = y.new_tensor([rows.zero - shift, max(float(y.min()), 0) + shift, y.max() + shift])
    if shift or y.mean() - y.median() > 0.15 * y.std():
        ensemble.floor.fill_(rows.zero)


def _scale_target(ensemble: Ensemble, members: Tensor, rows: GroupedRows) -> None:
    """Scale the target so that parallel lines through the groups leave residuals near 1, and size their intercepts."""
    warped = ensemble.observe(rows.y[None, None], 0)[members[0], 0].T
    low, middle, high = np.quantile(warped.numpy(), [0.05, 0.5, 0.95])
    if high > low:
        warped = warped.clamp(2 * low - high, 2 * high - low)
    rest, total = warped, float(warped.std()) or 1.0
    if rows.x.shape[1] <= _MOST_FEATURES_FOR_A_LINE:
        x = rows.within(rows.x)
        rest = warped - rows.x @ torch.linalg.solve(x.T @ x + 1e-3 * torch.eye(x.shape[1]), x.T @ warped)
    residuals = rows.within(rest)
    spread = max(float(residuals.square().sum() / max(1, len(rest) - len(rows.sizes))) ** 0.5, 1e-4 * total)
    ensemble.warps[members, 3], ensemble.warps[members, 4] = float(middle), spread
    between = min(float((rest - residuals).std()), total)
    ensemble.prior.log_effects[members, 0, 0] = math.log(max(between / spread, 0.3))
