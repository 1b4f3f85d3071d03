"""Predicting each fold's groups by the members that did not train on them, and what is chosen from that.

Members are ordered by family and then by fold.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewstep.distributions import student_quantile
from fewstep.heads.gaussian_process.ensemble import Belief, Ensemble
from fewstep.training.priors.families import FAMILIES
from fewstep.training.priors.groups import GroupedRows, Integers, Padded

_QUERIES = 32
_ROWS = 4000  # of support sets and queries, in each fold
_ELEMENTS = 2_000_000  # of the covariances that are held at once
_LEAST_WEIGHT = 0.05


class Trials(NamedTuple):
    """Support sets and queries, each as (folds, trials, rows), and the group of each trial."""

    support: Padded
    queries: Padded
    groups: Tensor

    @classmethod
    def draw(
        cls, rows: GroupedRows, folds: list[Integers], known: int, in_order: bool, random: np.random.Generator
    ) -> "Trials":
        """Give a fold's groups turns. A group with too few rows has no queries."""
        queries = int(np.clip(rows.sizes.max() - known, 1, _QUERIES))
        repeats = 1 if (in_order or not known) and rows.sizes.max() - known <= queries else 5
        count = min(max(4, _ROWS // (known + queries)), repeats * max(map(len, folds)))
        able = [fold[rows.sizes[fold] > known] for fold in folds]
        groups = np.stack(
            [np.resize(some if len(some) else fold, count) for some, fold in zip(able, folds, strict=True)]
        )
        splits = zip(*(rows.split(int(group), known, queries, in_order, random) for group in groups.flat), strict=True)
        support, asked = (
            Padded(*(part.unflatten(0, groups.shape) for part in Padded.of(each, width)))
            for each, width in zip(splits, (max(known, 1), 1), strict=True)
        )
        return cls(support, asked, torch.from_numpy(groups))

    @property
    def weights(self) -> Tensor:
        """Each query's share of a mean in which all groups count equally."""
        present = self.queries.present.double()
        totals = torch.bincount(self.groups.flatten(), present.sum(-1).flatten())
        return present / totals[self.groups].clamp(min=1)[..., None] / (totals > 0).sum().clamp(min=1)


class HeldOut:
    """The members' predictions for some trials. Values of queries are (folds, trials, outputs, queries)."""

    @torch.no_grad()
    def __init__(self, ensemble: Ensemble, rows: GroupedRows, trials: Trials, outliers: Tensor) -> None:
        self._ensemble, self._classes, self._trials = ensemble, rows.classes, trials
        self._families = len(ensemble.weights) // len(trials.groups)
        self._belief = Belief(*(torch.cat(parts, 1) for parts in zip(*self._beliefs(rows), strict=True)))
        self._weights = trials.weights[:, :, None]
        self._y = rows.y.flatten()[trials.queries.rows][:, :, None]
        self._outliers = outliers[trials.queries.rows][:, :, None]
        self._each = self._by_family((ensemble.probabilities if rows.classes else ensemble.means)(self._belief))

    @property
    def groups(self) -> int:
        """How many groups have queries."""
        return len(self._trials.groups[self._trials.queries.present.any(-1)].unique())

    def losses(self) -> Tensor:
        """Each family's mean squared error, or its log loss. Queries that are `outliers` would drown the rest."""
        return torch.stack([self._mean(self._loss(each) * ~self._outliers) for each in self._each])

    def family_weights(self) -> Tensor:
        """Weights for the families' average, by a power of their held-out likelihood that grows with the groups.

        The weights that minimise the held-out error were no better, and less steady with few groups.
        """
        losses, power = self.losses().nan_to_num(torch.inf), np.clip(self.groups / 10, 3, 20)
        weights = (-power * (2 * losses if self._classes else (losses + 1e-30).log())).softmax(0)
        weights *= torch.tensor([family.credit for family in FAMILIES[: self._families]])
        weights /= weights.sum()
        weights[weights < _LEAST_WEIGHT] = 0
        return weights / weights.sum()

    def calibration(self, weights: Tensor, freedoms: Sequence[float] = (3, 4, 6, 10, 30)) -> Tensor:
        """Return the first two values of `Ensemble.calibration` for these weights of the families."""
        if self._classes:
            logits, factors = self._mix(self._each, weights).log(), torch.linspace(0.5, 2, 31).double()
            losses = torch.stack([self._mean(self._loss((factor * logits).softmax(-2))) for factor in factors])
            return torch.stack([factors[losses.argmin()], factors.new_zeros(())])
        sizes, order = self._deviations(weights).abs().flatten().sort()
        covered, levels = self._weights.flatten()[order].cumsum(0), np.array([0.5, 0.7, 0.9, 0.97])
        found = sizes[torch.searchsorted(covered, torch.from_numpy(levels)).clamp(max=len(sizes) - 1)].numpy() + 1e-3
        ratios = {freedom: found / [student_quantile(freedom, each) for each in levels] for freedom in freedoms}
        freedom = min(ratios, key=lambda each: np.log(ratios[each]).std())
        return torch.tensor([ratios[freedom][2], freedom], dtype=torch.float64)

    def scores(self, weights: Tensor) -> dict[str, float]:
        """The accuracy and the log loss, or the MSE, under the ensemble's calibration."""
        mixed = self._mix(self._each, weights)
        if not self._classes:
            return {"mse": float(self._mean(self._loss(mixed)))}
        loss = self._loss((self._ensemble.calibration[0] * mixed.log()).softmax(-2))
        right = mixed.argmax(-2, keepdim=True) == self._y
        return {"accuracy": float(self._mean(right)), "log_loss": float(self._mean(loss))}

    def _beliefs(self, rows: GroupedRows) -> Iterator[Belief]:
        ensemble, (support, queries, groups) = self._ensemble, self._trials
        known, outputs = support.rows.shape[-1], ensemble.prior.linear.shape[-1]
        size = len(ensemble.weights) * (known + _QUERIES) * (outputs * known + rows.x.shape[1] + 32)
        for some in torch.arange(groups.shape[1]).split(max(1, _ELEMENTS // size)):
            index, present, asked = (part[:, some].repeat(self._families, 1, 1) for part in (*support, queries.rows))
            posterior, _ = ensemble.condition(rows.x[index], rows.y[index], present, rows.classes)
            yield ensemble.believe(posterior, rows.x[asked], rows.classes)

    def _deviations(self, weights: Tensor) -> Tensor:
        """How many deviations from the median each query's target lies, by bisection."""
        deviations, step = torch.zeros_like(self._y), 8.0
        floored = self._y <= self._ensemble.floor  # a target on the floor is inside as soon as a bound reaches it
        for _ in range(12):
            bound = self._ensemble.quantiles(self._belief, deviations.repeat(self._families, 1, 1, 1))
            below = self._mix(self._by_family(bound), weights) <= self._y + 1e-9
            deviations, step = deviations + torch.where(below, step, -step), step / 2
        return torch.where(floored, deviations.clamp(max=0), deviations)

    def _by_family(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (self._families, -1))

    def _mix(self, values: Tensor, weights: Tensor) -> Tensor:
        return torch.tensordot(weights[weights > 0], values[weights > 0], 1)

    def _loss(self, predicted: Tensor) -> Tensor:
        return -predicted.take_along_dim(self._y, -2).log() if self._classes else (predicted - self._y).square()

    def _mean(self, values: Tensor) -> Tensor:
        return (values * self._weights).sum()
