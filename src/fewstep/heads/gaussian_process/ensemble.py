"""From the members' Gaussian processes to one prediction: a mean with an interval, or the classes' probabilities."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.devices import to_float64
from fewstep.distributions import student_quantile
from fewstep.heads.gaussian_process.posterior import Posterior, Rows, condition_on_classes, condition_on_numbers
from fewstep.heads.gaussian_process.prior import Prior, Terms

_NODES, _NODE_WEIGHTS = (part.tolist() for part in np.polynomial.hermite_e.hermegauss(5))
_SHARED = ("prior.knots", "prior.bounds", "floor", "calibration", "squares")  # the tensors that are not by member
NO_FLOOR = -1e30


class Belief(NamedTuple):
    """Each member's normal distribution of some rows' warped targets, as (members, tasks, outputs, rows)."""

    mean: Tensor
    variance: Tensor
    noise: Tensor  # the part of the variance that more rows would not remove


class Warp(NamedTuple):
    """y ↦ (log(y − zero) − centre) / spread for y − zero from `low` to `high`, continued by straight lines.

    So no prediction grows exponentially, and any y is allowed. If `low` equals `high`, the whole map is linear.
    """

    zero: Tensor
    low: Tensor
    high: Tensor
    centre: Tensor
    spread: Tensor

    def __call__(self, y: Tensor) -> Tensor:
        inside = (y - self.zero).clamp(self.low, self.high)
        return (inside.log() + (y - self.zero - inside) / inside - self.centre) / self.spread

    def inverse(self, warped: Tensor) -> Tensor:
        logarithm = warped * self.spread + self.centre
        inside = logarithm.maximum(self.low.log()).minimum(self.high.log())
        return self.zero + inside.exp() * (1 + logarithm - inside)


class Ensemble(nn.Module):
    """A `Prior`, with each member's warp of the target and its weight in the average. The arguments are the prior's.

    Attributes:
        floor: the least value that a prediction or a bound may take.
        calibration: for numbers, the scale and the degrees of freedom of the t distribution that errors follow, in
            units of the predicted deviation, and a factor on the variance of a task with no rows.
            For classes, the first is the factor on the logits.
        squares: each feature's mean square in training, in the first column for a number and the second for a level.
    """

    warps: Tensor
    weights: Tensor
    floor: Tensor
    calibration: Tensor
    squares: Tensor

    def __init__(self, features: int, outputs: int = 1, members: int = 1, curves: int = 0) -> None:
        super().__init__()
        self.prior = Prior(features, outputs, members, curves)
        self.register_buffer("warps", torch.tensor([[-1.0, 1, 1, 0, 1]] * members, dtype=torch.float64))
        self.register_buffer("weights", torch.full((members,), 1 / members, dtype=torch.float64))
        self.register_buffer("floor", torch.tensor(NO_FLOOR, dtype=torch.float64))
        self.register_buffer("calibration", torch.tensor([1.0, 100, 1], dtype=torch.float64))
        self.register_buffer("squares", torch.zeros(features, 2, dtype=torch.float64))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> Self:
        tensors = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
        members, inputs, outputs = tensors["prior.linear"].shape
        with torch.device("meta"):
            ensemble = cls(inputs - 1, outputs, members, len(tensors["prior.knots"]))
        ensemble.load_state_dict(tensors, assign=True)
        return ensemble.requires_grad_(False)

    def pruned(self) -> Self:
        """Return a frozen copy without the members whose weight is 0."""
        kept, tensors = self.weights > 0, self.state_dict()
        return self.from_tensors(
            {name: each.clone() if name in _SHARED else each[kept] for name, each in tensors.items()}
        )

    @property
    def warp(self) -> Warp:
        return Warp(*self.warps[:, None, None, None].unbind(-1))

    def observe(self, y: Tensor, classes: int) -> Tensor:
        """Return what each member models of labels (…, rows), or of numbers (…, rows, outputs) if `classes` is 0.

        Each class has a sign, which is +1 in its own rows. Two classes share one.
        """
        if not classes:
            return self.warp(y.mT)
        signs = 2.0 * F.one_hot(y, classes).mT.double() - 1
        return signs[..., 1:, :] if classes == 2 else signs

    def condition(self, x: Tensor, y: Tensor, present: Tensor, classes: int) -> tuple[Posterior, Tensor]:
        """Condition on x (members or 1, tasks, rows, features), and say which rows count as outliers."""
        rows, observed = Rows(self._terms(x), present), self.observe(y, classes)
        if classes:
            return condition_on_classes(rows, observed), torch.zeros_like(present)
        posterior, added = condition_on_numbers(rows, observed, self.prior.freedom)
        factor = posterior.factor * torch.where(present.any(-1), 1.0, self.calibration[2])[..., None, None]
        return posterior._replace(factor=factor), self.average((added > 0).double())[None, :, 0] > 0.5

    def believe(self, posterior: Posterior, x: Tensor, classes: int) -> Belief:
        terms = self._terms(x)
        mean, variance = posterior.at(terms)
        noise = torch.ones_like(mean) if classes else posterior.factor * terms.noise.mT
        variance = posterior.factor * variance + noise
        return Belief(mean, variance + self.prior.extrapolation(x).mT if self.prior.knots.shape[0] else variance, noise)

    def _terms(self, x: Tensor) -> Terms:
        """The prior at x, where NaN counts as 0 and adds the variance that its feature would have explained.

        For a number that is noise. For a category it is a random effect, since a task's rows often share a new level.
        """
        missing, prior = x.isnan(), self.prior
        terms = prior(torch.where(missing, 0.0, x))
        effects = (2 * prior.log_effects.mT[:, 1 : 1 + x.shape[-1]]).exp()
        sizes = (prior.linear[:, 1:].square().mean(-1, keepdim=True) + effects).detach() * self.squares
        lost = missing.double() @ sizes[:, None]
        return terms._replace(
            noise=terms.noise + lost[..., :1], loadings=torch.cat([terms.loadings, lost[..., 1:].sqrt()], -1)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move to another device, but stay in float64, which a Cholesky factor needs."""
        device = to_float64(fn(torch.zeros((), device=self.weights.device))).device
        return super()._apply(lambda tensor: tensor.to(device), recurse)

    def average(self, values: Tensor) -> Tensor:
        return (self.weights[:, None, None, None] * values).sum(0)

    def means(self, belief: Belief) -> Tensor:
        """Each member's mean of the target itself over the noise, by Gauss–Hermite quadrature.

        Averaging over the uncertain function too would let a logarithm's long tail lift distant forecasts.
        """
        warp, deviation, total = self.warp, belief.noise.sqrt(), sum(_NODE_WEIGHTS)
        values = [
            weight / total * warp.inverse(belief.mean + node * deviation).maximum(self.floor)
            for node, weight in zip(_NODES, _NODE_WEIGHTS, strict=True)
        ]
        return torch.stack(values).sum(0)

    def quantiles(self, belief: Belief, deviations: Tensor | float) -> Tensor:
        """Each member's value of the target that lies so many deviations above its median."""
        return self.warp.inverse(belief.mean + deviations * belief.variance.sqrt()).maximum(self.floor)

    def probabilities(self, belief: Belief) -> Tensor:
        """Each member's probabilities of the classes."""
        z = belief.mean / belief.variance.sqrt()
        z = torch.cat([-z, z], -2) if z.shape[-2] == 1 else z
        each = (1 + torch.erf(z.float() / math.sqrt(2)).double()) / 2 + 1e-6  # ONNX Runtime has no erf of float64
        return each / each.sum(-2, keepdim=True)

    def predict(self, belief: Belief, classes: int) -> Tensor:
        """Return logits or means, as (tasks, rows, outputs)."""
        if classes:
            return self.calibration[0] * self.average(self.probabilities(belief)).log().mT
        return self.average(self.means(belief)).mT

    def variance(self, belief: Belief) -> Tensor:
        """The variance of the targets, as (tasks, rows, outputs). Under a warp it is approximate."""
        half = self.average(self.quantiles(belief, 1.0) - self.quantiles(belief, -1.0)) / 2
        return (half * half).mT

    def interval(
        self, belief: Belief, probability: float, calibration: Sequence[float] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the lower bound, the mean and the upper bound, each as (tasks, rows, outputs).

        The bounds are widened to hold the mean, if skew puts it outside.
        """
        scale, freedom, _ = calibration or self.calibration.tolist()
        deviations = scale * student_quantile(freedom, probability)
        low, high = (self.average(self.quantiles(belief, side)).mT for side in (-deviations, deviations))
        mean = self.predict(belief, 0)
        return low.minimum(mean), mean, high.maximum(mean)
