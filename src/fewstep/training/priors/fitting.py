"""Fitting an ensemble of priors to groups of rows.

The groups are split into folds. Each family has a member for each fold, which trains on the other folds. Gradient steps
fit the kernel and the network, and now and then the trend is solved for. The held-out predictions then choose when each
family stops, its weight in the average, and the width of the intervals.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from fewstep.heads.gaussian_process.ensemble import Ensemble
from fewstep.heads.gaussian_process.posterior import Rows, class_sites, condition_on_numbers
from fewstep.training.priors import likelihood
from fewstep.training.priors.families import FOLDS, initialize
from fewstep.training.priors.groups import GroupedRows, Integers, Padded
from fewstep.training.priors.held_out import HeldOut, Trials
from fewstep.training.priors.trend import Trend

_BLOCK, _BATCH = 32, 256  # the most rows of one group in a step, and about how many rows in all
_TREND_BLOCK, _TREND_BATCH = 64, 1024
_MOST_TREND_WORK = 1_000_000  # terms² × outputs. Past it, the trend is a line, and gradient steps fit it
_CHECKS = (0.1, 0.25, 0.5, 0.75, 1.0)  # the shares of the steps after which a family may stop
_GROSS = 1000.0  # a row with this much added noise, in most members' view, has no say in choosing among them
_RATE = 0.04
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.0}
_ADAM |= {"fused": True, "amsgrad": False, "maximize": False}


class Fitting:
    """Fits `ensemble` in place. A step costs the same for any number of rows, and a check is linear in it.

    Args:
        shots: how many rows of a new group are expected to be known.
    """

    def __init__(self, ensemble: Ensemble, rows: GroupedRows, shots: int, seed: int) -> None:
        self._ensemble, self._prior, self._rows, self._shots = ensemble, ensemble.prior, rows, shots
        self._random, members = np.random.default_rng(seed), len(ensemble.weights)
        self._families, self._outputs = members // FOLDS, self._prior.linear.shape[-1]
        order = self._random.permutation(len(rows.sizes))
        self._folds = [np.resize(order, max(len(order), FOLDS))[fold::FOLDS] for fold in range(FOLDS)]
        self._trains = np.stack([~np.isin(np.arange(len(order)), fold) for fold in self._folds])
        self._trend = Trend(self._prior, rows)
        self._solves_trend = len(self._trend.parts) ** 2 * self._outputs <= _MOST_TREND_WORK
        initialize(ensemble, rows)
        # These three are by member and row.
        self._observed = ensemble.observe(rows.y[None, None], rows.classes)[:, 0].mT.expand(members, -1, -1)
        self._outlier_noise = rows.x.new_zeros(members, len(rows.x))
        self._trend_values: Tensor | None = None

    def run(self, steps: int, on_step: Callable[[int, float], object] = lambda step, loss: None) -> None:
        ensemble, prior = self._ensemble, self._prior
        self._solve_trend()
        if self._trend_values is not None:
            prior.mean_size.copy_(self._trend_values[..., :1].std(1, keepdim=True).clamp(min=1))
        weights = {name: each for name, each in prior.named_parameters() if name != "linear" or not self._solves_trend}
        start = {name: each.detach().clone() for name, each in weights.items()}
        trained: list[Tensor] = list(weights.values())
        first, second = ([torch.zeros_like(each) for each in trained] for _ in range(2))
        counts = [torch.zeros((), dtype=torch.float32) for _ in trained]
        trials, checks = self._validation_trials(), {math.ceil(share * steps) for share in _CHECKS}
        best = torch.full((self._families,), torch.inf, dtype=torch.float64)
        kept = {name: tensor.clone() for name, tensor in self._member_tensors().items()}
        for step in range(1, steps + 1):
            loss = self._batch_loss() + likelihood.penalty(weights, start) / len(self._rows.x)
            gradients = [each.nan_to_num(0, 0, 0).contiguous() for each in torch.autograd.grad(loss.sum(), trained)]
            with torch.no_grad():  # the class Adam would import the compiler, which takes as long as a fit
                rate = _RATE * min(1, 0.05 + 2 * (1 - step / steps))
                adam(trained, gradients, first, second, [], counts, lr=rate, **_ADAM)
            if step in checks:
                self._solve_trend()
                losses = self._held_out(trials).losses()
                better, best = (losses < best).repeat_interleave(FOLDS), torch.fmin(losses, best)
                for name, tensor in self._member_tensors().items():
                    kept[name][better] = tensor[better]
            on_step(step, float(loss.detach().mean()))
        prior.load_state_dict(kept, strict=False)
        held_out = self._held_out(trials)
        family_weights = held_out.family_weights()
        ensemble.weights.copy_(family_weights.repeat_interleave(FOLDS) / FOLDS)
        ensemble.calibration[:2] = held_out.calibration(family_weights)
        if not self._rows.classes:
            without_rows = self._held_out(Trials.draw(self._rows, self._folds, 0, False, self._random))
            scale, freedom, _ = ensemble.calibration.tolist()
            ensemble.calibration[2] = (without_rows.calibration(family_weights, [freedom])[0] / scale) ** 2

    def scores(self, known: int, in_order: bool) -> dict[str, float] | None:
        """The held-out scores with so many rows known, or None if fewer than three groups can be tested so."""
        if (self._rows.sizes > known).sum() < 3:
            return None
        held = self._held_out(Trials.draw(self._rows, self._folds, known, in_order, self._random))
        weights = self._ensemble.weights[::FOLDS] * FOLDS
        return held.scores(weights) | {"groups": held.groups} if held.groups >= 3 else None

    def _held_out(self, trials: Trials) -> HeldOut:
        outliers = (self._outlier_noise > _GROSS).double().mean(0) > 0.7
        return HeldOut(self._ensemble, self._rows, trials, outliers)

    def _validation_trials(self) -> Trials:
        rows = self._rows
        known = min(self._shots, int(np.median(rows.sizes)) - 1, _TREND_BLOCK)
        trials = Trials.draw(rows, self._folds, known, rows.forecasts, self._random)
        return trials if trials.queries.present.any() else Trials.draw(rows, self._folds, known, False, self._random)

    def _member_tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._prior.state_dict().items() if name not in ("knots", "bounds")}

    def _batch_loss(self) -> Tensor:
        """Each member's loss per row, on a batch of blocks from the groups that it trains on."""
        rows, random = self._rows, self._random
        width, size = int(min(_BLOCK, rows.sizes.max())), float(rows.sizes.mean())
        count = max(1, int(_BATCH / min(width, size) / math.sqrt(self._outputs)))
        count = min(count, int(self._trains.sum(1).min()) * math.ceil(size / width))
        chances = self._trains * np.sqrt(np.maximum(rows.sizes / width, 1))
        groups = np.stack([_systematic_sample(each, count, random) for each in chances])
        index, present = (part.repeat(self._families, 1, 1) for part in rows.draw(groups, width, random))
        at = torch.arange(len(index))[:, None, None], index
        block = Rows(
            self._prior(rows.x[index], None if self._trend_values is None else self._trend_values[at]), present
        )
        if rows.classes:
            return likelihood.classes_loss(block, self._observed[at].mT) / present.sum((1, 2))
        known, noise = int(min(width - 1, self._shots * 2 ** random.uniform(-1.5, 1.5))), self._outlier_noise[at]
        loss = likelihood.numbers_loss(block, self._observed[at].mT, noise[:, :, None], self._prior.freedom, known)
        return loss / present.sum((1, 2))

    @torch.no_grad()
    def _solve_trend(self) -> None:
        """Go through all rows: find the outliers, and solve for the trend under the present kernel."""
        if self._rows.classes and not self._solves_trend:
            return
        blocks = self._rows.blocks(_TREND_BLOCK, _TREND_BATCH // self._outputs, self._random)
        gram = sum(self._gram(*each) for each in blocks)
        if self._solves_trend:
            assert isinstance(gram, Tensor)
            self._trend.fit(gram)
            self._trend_values = torch.cat([self._prior.trend(some[None]) for some in self._rows.x.split(4096)], 1)

    def _gram(self, blocks: Padded, groups: Tensor, splits: Tensor) -> Tensor | int:
        """Note some blocks' outliers, and return their part of what `Trend.fit` takes."""
        (index, present), prior = blocks, self._prior
        x, y = self._rows.x[index][None], self._observed[:, index].mT
        trend = prior.trend(x.flatten(1, 2)).unflatten(1, index.shape)
        terms = prior(x, trend)
        block = Rows(terms, present[None])
        if self._rows.classes:
            y, noise = class_sites(block, y, rounds=3)
        else:
            added = condition_on_numbers(block, y, prior.freedom)[1]
            self._outlier_noise[:, index[present]], noise = added[:, :, 0][:, present], terms.noise.mT + added
        if not self._solves_trend:
            return 0
        lower = (block if splits.max() == 1 else Rows(terms, present[None], splits[:, None, None])).cholesky(noise)
        basis = self._trend.terms(x)[:, :, None].expand(len(lower), -1, self._outputs, -1, -1)
        both = torch.cat([basis, (y - (terms.mean - trend).mT)[..., None]], -1)
        used = torch.from_numpy(self._trains)[:, groups, None, None].repeat(self._families, 1, 1, 1) & block.present
        whitened = (
            torch.linalg.solve_triangular(lower, both * used[..., None], upper=False).transpose(1, 2).flatten(2, 3)
        )
        return whitened.mT @ whitened


def _systematic_sample(chances: NDArray[np.float64], count: int, random: np.random.Generator) -> Integers:
    """Draw indices in proportion to `chances`, with as few repeats as that allows."""
    order = random.permutation(len(chances))
    totals = np.cumsum(chances[order])
    return order[np.searchsorted(totals, (np.arange(count) + random.random()) / count * totals[-1], "right")]
