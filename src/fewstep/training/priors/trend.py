"""The population's trend: a line and a curve for each feature, fitted by generalised least squares.

A curve has a smooth part, which continues at its last slope outside the training range. Where a feature has few
values, as years and visits do, each value also has an effect of its own. Every part has its own prior variance, which
is chosen by the marginal likelihood (MacKay 1992), so a part that the data does not call for shrinks away.
"""

import torch
from torch import Tensor

from fewstep.heads.gaussian_process.prior import PIECES, Prior
from fewstep.training.priors.groups import GroupedRows

_SMOOTH_TERMS = 10
_MOST_ROWS = 20_000  # that shape a curve's basis
_ROUNDS = 12
_WIDE = 1e6  # the prior variance of the intercept


class Trend:
    """The trend's basis. Its terms are 1, the features, and those of the curves. `parts` gives each term's part."""

    def __init__(self, prior: Prior, rows: GroupedRows) -> None:
        features, curves = rows.x.shape[1], len(prior.knots)
        self._prior = prior
        self._curves: list[
            tuple[int, Tensor, Tensor, Tensor]
        ] = []  # a feature, its knots, and its terms' lines and bends
        parts, varies = [0, *(1 + rows.columns).tolist()], rows.within(rows.x[:, :curves]).square().mean(0) > 0.05
        self._smooth: dict[int, tuple[int, float]] = {}  # by feature: its part, and that part's variance per length
        sample = rows.x[:: 1 + len(rows.x) // _MOST_ROWS]
        for feature in range(curves):
            prior.bounds[:, feature] = torch.stack(torch.aminmax(rows.x[:, feature]))
            values, knots = sample[:, feature], _knots(sample[:, feature])
            prior.knots[feature, 1 : 1 + len(knots)] = knots
            if len(knots) < 5:
                continue
            lines, bends, unit = _smooth_terms(values, knots)
            self._smooth[feature] = max(parts) + 1, unit
            parts += [max(parts) + 1] * bends.shape[1]
            if varies[feature] and len(values.unique()) == len(knots) - 2 <= len(values) // 3:
                hats = _hats(knots)
                parts += [max(parts) + 1] * hats.shape[1]
                lines, bends = torch.cat([lines, hats.new_zeros(2, hats.shape[1])], 1), torch.cat([bends, hats], 1)
            self._curves.append((feature, knots, lines, bends))
        self.parts = torch.tensor(parts)
        self._features = features
        self._variances: Tensor | None = None

    def terms(self, x: Tensor) -> Tensor:
        found = [torch.ones_like(x[..., :1]), x]
        for feature, knots, lines, bends in self._curves:
            values = x[..., feature, None]
            found.append(lines[0] + values * lines[1] + (values - knots).relu() @ bends)
        return torch.cat(found, -1)

    def fit(self, joint: Tensor) -> None:
        """Set the prior's trend from AᵀC⁻¹A, by member and output. A holds the terms and then the target."""
        gram, moments = joint[..., :-1, :-1], joint[..., :-1, -1]
        membership = torch.nn.functional.one_hot(self.parts).double()
        information = (gram.diagonal(dim1=-2, dim2=-1) @ membership).mean(1, keepdim=True) + 1e-9
        least = 1e-3 / information
        variances = 1 + 1e4 * least if self._variances is None else self._variances.maximum(1e3 * least)
        for _ in range(_ROUNDS):
            variances[..., 0] = _WIDE
            each = variances[..., self.parts]
            covariance = torch.cholesky_inverse(
                torch.linalg.cholesky_ex(gram + torch.diag_embed(1 / each + 1e-12 * gram.diagonal(dim1=-2, dim2=-1))).L
            )
            weights, uncertain = (covariance @ moments[..., None])[..., 0], covariance.diagonal(dim1=-2, dim2=-1)
            determined = (1 - uncertain / each).clamp(min=1e-9).sum(1, keepdim=True) @ membership
            variances = (weights.square().sum(1, keepdim=True) @ membership / determined).maximum(least)
        self._variances = variances
        self._store(weights.mT, uncertain.mean(1), variances[:, 0])

    def _store(self, weights: Tensor, uncertain: Tensor, variances: Tensor) -> None:
        prior, start, curves = self._prior, 1 + self._features, len(self._prior.knots)
        prior.linear.copy_(weights[:, :start])
        # Past the range, the slope is also uncertain by a tenth of itself.
        prior.drift[:, :curves, 0] = (uncertain + 0.01 * weights.square().mean(-1))[:, 1 : 1 + curves] + 0.01
        for feature, knots, lines, bends in self._curves:
            own = weights[:, start : (start := start + bends.shape[1])]
            prior.linear[:, [0, 1 + feature]] += lines @ own
            hinges = torch.stack([-knots[:, None] * (bends @ own), bends @ own], -2)
            prior.pieces[:, feature, 1 : 1 + len(knots)] = hinges.cumsum(1)
            part, unit = self._smooth[feature]
            prior.drift[:, curves + feature, 0] = variances[:, part] * unit / 3


def _knots(values: Tensor) -> Tensor:
    """The distinct values, or quantiles if there are many, and one more knot at each end."""
    inner = values.unique()
    if len(inner) > PIECES - 3:
        inner = values.quantile(torch.linspace(0, 1, PIECES - 3, dtype=values.dtype), interpolation="nearest").unique()
    if len(inner) < 2:
        return inner
    return torch.cat([2 * inner[:1] - inner[1:2], inner, 2 * inner[-1:] - inner[-2:-1]])


def _smooth_terms(values: Tensor, knots: Tensor) -> tuple[Tensor, Tensor, float]:
    """The leading terms of a curve whose slope is a random walk, less their best lines, with a total variance of 1.

    Returns their intercepts and slopes (2, terms), their bends (knots, terms), and the walk's variance per length.
    """
    steps = torch.zeros_like(knots)
    steps[2:-2] = ((knots[3:-1] - knots[1:-3]) / 2).sqrt()
    hinges, line = (values[:, None] - knots).relu() * steps, torch.stack([torch.ones_like(values), values], 1)
    fitted = torch.linalg.solve(line.T @ line, line.T @ hinges)
    rest = hinges - line @ fitted
    sizes, directions = torch.linalg.eigh(rest.T @ rest / len(values))
    total = float(sizes.sum()) + 1e-30
    directions = directions[:, -min(_SMOOTH_TERMS, len(knots) - 4) :] / total**0.5
    return -fitted @ directions, steps[:, None] * directions, 1 / total


def _hats(knots: Tensor) -> Tensor:
    """The bends of functions that are each 1 at one inner knot, and 0 at all others."""
    heights = torch.eye(len(knots), dtype=knots.dtype)[:, 1:-1]
    slopes = torch.nn.functional.pad(heights.diff(dim=0) / knots.diff()[:, None], (0, 0, 1, 1))
    return slopes.diff(dim=0)
