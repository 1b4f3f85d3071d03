"""Conditioning a prior on tasks' rows.

Values of rows are (members, tasks, outputs, rows). Tasks are padded to one length, and `present` (members or 1, tasks,
rows) says which rows are real.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewstep.heads.gaussian_process.prior import Terms

EXACT_ROWS = 128  # a task with more is summarised at this many of its rows, at a cost linear in the rest
OUTLIER = 5.0  # standard deviations from what a task's other rows predict
_OUTLIER_ROUNDS = 4
_NOISIEST = 25.0  # the most that a task's variance factor may excuse, so that two outliers do not hide each other
_FEWEST_FOR_OUTLIERS = 3  # of two rows that disagree, either could be the wrong one
_JITTER = 1e-10


class Posterior(NamedTuple):
    """With k a new row's covariance with the `anchors`, its mean moves by k·weights and its variance by |root k|²."""

    anchors: Terms
    weights: Tensor  # (members, tasks, outputs, anchors)
    root: Tensor  # (members, tasks, outputs or 1, anchors, anchors)
    factor: Tensor  # on each task's variances: (members, tasks, outputs, 1)

    def take(self, tasks: Tensor) -> "Posterior":
        return Posterior(self.anchors.take(tasks, 1), *(part.index_select(1, tasks) for part in self[1:]))

    def padded(self, width: int) -> "Posterior":
        """The same posterior with this many anchors."""
        more = width - self.weights.shape[-1]
        anchors = Terms(*(F.pad(part, (0, 0, 0, more)) for part in self.anchors))
        return Posterior(anchors, F.pad(self.weights, (0, more)), F.pad(self.root, (0, more, 0, more)), self.factor)

    @classmethod
    def joined(cls, posteriors: Sequence["Posterior"]) -> "Posterior":
        anchors, *rest = zip(*posteriors, strict=True)
        return cls(
            Terms(*(torch.cat(part, 1) for part in zip(*anchors, strict=True))), *(torch.cat(part, 1) for part in rest)
        )

    def at(self, terms: Terms) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of the function at new rows, without the noise and the factor."""
        cross = self.anchors.covariance(terms)
        explained = (self.root @ cross[:, :, None]).square().sum(-2)
        return terms.mean.mT + self.weights @ cross, (terms.variance()[:, :, None] - explained).relu()


class _Solution(NamedTuple):
    """With C the covariance of the rows, noise included, and r their residuals."""

    solved: Tensor  # C⁻¹r
    precision: Tensor  # the diagonal of C⁻¹
    weights: Tensor
    root: Tensor

    def left_out(self, residuals: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the function at each row, given the task's other rows."""
        return residuals - self.solved / self.precision, (1 / self.precision - noise).clamp(min=1e-12)


class Rows:
    """The covariance of some tasks' rows, ready to be solved under any noise.

    Past `EXACT_ROWS`, it is the FITC approximation (Snelson and Ghahramani 2006). Its anchors are a task's last rows,
    which matter most to a forecast, and others spread evenly.

    Args:
        share: multiplies the covariance. A task that is split at random into c blocks, each with c times the
            covariance, says as much about the mean as it did whole.
    """

    def __init__(self, terms: Terms, present: Tensor, share: Tensor | None = None) -> None:
        self.terms = self.anchors = terms
        self.present = present[:, :, None]
        self.exact = present.shape[-1] <= EXACT_ROWS
        if self.exact:
            kept = present[..., None] & present[..., None, :]
            self._covariance = (terms.covariance(terms) * (kept if share is None else kept * share))[:, :, None]
            return
        index = _anchor_rows(present.sum(-1))[..., None]
        self.anchors = Terms(*(part.take_along_dim(index, 2) for part in terms))
        among = self.anchors.covariance(self.anchors)
        self._whitening = _inverse_root(among + torch.diag_embed(100 * _JITTER * self.anchors.variance()))[:, :, None]
        self._projected = self._whitening @ (self.anchors.covariance(terms) * present[..., None, :])[:, :, None]
        self._unexplained = (terms.variance()[:, :, None] - self._projected.square().sum(-2)).relu()

    def cholesky(self, noise: Tensor) -> Tensor:
        """The lower factor of the exact covariance with this noise. Padding has a variance of 1."""
        diagonal = torch.where(self.present, noise + _JITTER * self.terms.variance()[:, :, None], 1.0)
        return torch.linalg.cholesky_ex(self._covariance + torch.diag_embed(diagonal)).L

    def solve(self, residuals: Tensor, noise: Tensor) -> _Solution:
        residuals = torch.where(self.present, residuals, 0.0)
        if self.exact:
            root = _triangular_inverse(self.cholesky(noise)) * self.present[..., None, :]
            solved = (root.mT @ (root @ residuals[..., None]))[..., 0]
            return _Solution(solved, torch.where(self.present, root.square().sum(-2), 1.0), solved, root)
        inverse = 1 / (noise + self._unexplained)
        weighted = self._projected * inverse[..., None, :]
        identity = torch.eye(EXACT_ROWS).to(weighted)
        inner = _inverse_root(identity + weighted @ self._projected.mT)
        through = inner @ weighted
        summary = through @ residuals[..., None]
        learned = torch.linalg.cholesky_ex((1 + _JITTER) * identity - inner.mT @ inner).L
        return _Solution(
            inverse * residuals - (through.mT @ summary)[..., 0],
            inverse - through.square().sum(-2),
            (self._whitening.mT @ (inner.mT @ summary))[..., 0],
            learned.mT @ self._whitening,
        )


def condition_on_numbers(rows: Rows, y: Tensor, freedom: Tensor) -> tuple[Posterior, Tensor]:
    """Condition on real values. Also return the noise that was added to each row, which is 0 but for outliers."""
    residuals, noise = torch.where(rows.present, y - rows.terms.mean.mT, 0.0), rows.terms.noise.mT
    counts, freedom = rows.present.sum(-1, keepdim=True), freedom[..., None]
    added, solution = torch.zeros_like(noise), rows.solve(residuals, noise)
    for _ in range(_OUTLIER_ROUNDS):
        with torch.no_grad():
            mean, variance = solution.left_out(residuals, noise + added)
            others = (residuals * solution.solved).sum(-1, keepdim=True) - solution.solved**2 / solution.precision
            expected = (variance + noise) * ((freedom + others.relu()) / (freedom + counts - 1)).clamp(max=_NOISIEST)
            excess = ((residuals - mean).square() / expected / OUTLIER**2 - 1).relu().amax(-2, keepdim=True)
            wanted = 10 * OUTLIER**2 * excess * (1 + excess) * expected.mean(-2, keepdim=True)
            wanted = torch.where(rows.present & (counts >= _FEWEST_FOR_OUTLIERS), wanted, 0.0)
        if not wanted.any() and not added.any():
            break
        added, solution = wanted, rows.solve(residuals, noise + wanted)
    if (unusual := 2 * (added > 0).sum(-1, keepdim=True) > counts).any():  # then it is the task that is unusual
        added = torch.where(unusual, 0.0, added)
        solution = rows.solve(residuals, noise + added)
    factor = (freedom + (residuals * solution.solved).sum(-1, keepdim=True)) / (freedom + counts)
    return Posterior(rows.anchors, solution.weights, solution.root, factor), added


def condition_on_classes(rows: Rows, signs: Tensor) -> Posterior:
    """Condition on signs, +1 or −1, that are those of the function plus standard normal noise."""
    values, noise = class_sites(rows, signs)
    solution = rows.solve(values - rows.terms.mean.mT, noise)
    return Posterior(rows.anchors, solution.weights, solution.root, torch.ones_like(solution.weights[..., :1]))


@torch.no_grad()
def class_sites(rows: Rows, signs: Tensor, rounds: int = 8) -> tuple[Tensor, Tensor]:
    """Return values and noises that stand for the signs, by expectation propagation with all rows updated at once.

    The gradient of the signs' marginal likelihood is that of these values, held fixed (Rasmussen and Williams 2006,
    sections 3.6 and 5.5.2).
    """
    prior = rows.terms.mean.mT
    precision, shift = _match_moments(prior, torch.zeros_like(prior), signs)
    for done in range(rounds):
        residuals, noise = shift / precision - prior, 1 / precision
        mean, variance = rows.solve(residuals, noise).left_out(residuals, noise)
        new = _match_moments(prior + torch.where(rows.present, mean, 0.0), variance, signs)
        precision, shift = (
            old.lerp(each, 0.7 if done else 1.0) for old, each in zip((precision, shift), new, strict=True)
        )
    return shift / precision, 1 / precision


def _match_moments(mean: Tensor, variance: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """The precision, and the precision times the value, of a Gaussian observation that has the effect of a sign."""
    spread = (1 + variance).sqrt()
    z = signs * mean / spread
    ratio = (-z * z / 2 - math.log(2 * math.pi) / 2 - torch.special.log_ndtr(z)).exp()
    slope, curvature = signs * ratio / spread, ratio * (z + ratio) / spread**2
    precision = (curvature / (1 - curvature * variance)).clamp(min=1e-6)
    return precision, precision * mean + slope * (1 + precision * variance)


def _anchor_rows(counts: Tensor) -> Tensor:
    """The indices of the anchors, for tasks that each have more than `EXACT_ROWS` rows."""
    last = EXACT_ROWS // 4
    spread, places = EXACT_ROWS - last, torch.arange(EXACT_ROWS, device=counts.device)
    counts = counts[..., None]
    return torch.where(places < spread, places * (counts - last) // spread, counts - EXACT_ROWS + places)


def _inverse_root(matrix: Tensor) -> Tensor:
    return _triangular_inverse(torch.linalg.cholesky_ex(matrix).L)


def _triangular_inverse(lower: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, torch.eye(lower.shape[-1]).to(lower), upper=False)
