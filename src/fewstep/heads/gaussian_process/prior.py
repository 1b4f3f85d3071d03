"""The learned prior over a task's function: its mean, its kernel and its noise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

PIECES = 64  # of each feature's curve. A power of two, for the search
NO_KNOT = 1e30
_FACTORS = 3  # the rank of the correlations between random effects
_LEARNED_EFFECTS = 2  # outputs of the network that get a random effect
_NOISE_FLOOR = 1e-6


class Terms(NamedTuple):
    """The prior at some rows. Each tensor starts with (members, tasks, rows), and has one more dimension."""

    mean: Tensor  # one for each output
    loadings: Tensor  # on independent standard normal random effects
    position: Tensor  # in units of the length scales
    amplitudes: Tensor  # of the smooth and of the rough kernel
    noise: Tensor  # its variance

    def take(self, index: Tensor, dimension: int) -> "Terms":
        return Terms(*(part.index_select(dimension, index) for part in self))

    def variance(self) -> Tensor:
        """The diagonal of `covariance`, without the noise."""
        return self.loadings.square().sum(-1) + self.amplitudes.square().sum(-1)

    def covariance(self, other: "Terms") -> Tensor:
        """Random effects, plus a Matérn-3/2 kernel, plus an exponential kernel."""
        lengths = self.position.square().sum(-1)[..., None] + other.position.square().sum(-1)[..., None, :]
        distance = ((lengths - 2 * self.position @ other.position.mT).abs() + 1e-12).sqrt()
        smooth = self.amplitudes[..., :1] @ other.amplitudes[..., :1].mT
        stationary = torch.addcmul(self.amplitudes @ other.amplitudes.mT, smooth, distance)
        return torch.addcmul(self.loadings @ other.loadings.mT, stationary, (-distance).exp())


class Prior(nn.Module):
    """Several priors of one form, called members, which are computed together in float64.

        mean      m(x) = b + wᵀx + Σⱼ cⱼ(xⱼ) + h₀(x)          cⱼ is piecewise linear, and h is a network
        kernel    φ(x)ᵀ Σ φ(x′) + a(x) a(x′) k(x, x′)         φ = (1, x, m(x), h₁(x), h₂(x)), and k is stationary
        noise     σ(x)²                                       log a and log σ are bounded functions of x

    Each task also has its own factor on all variances, from an inverse gamma distribution with learned degrees of
    freedom. Without c, h, a and that factor, this is a linear mixed model.

    Args:
        features: the length of x.
        outputs: how many means there are. They share the kernel.
        members: how many priors.
        curves: how many of the first features have a curve cⱼ.
        hidden: the width of the network.
    """

    knots: Tensor
    pieces: Tensor
    uses_network: Tensor
    gates: Tensor
    mean_size: Tensor
    bounds: Tensor
    drift: Tensor

    def __init__(self, features: int, outputs: int = 1, members: int = 1, curves: int = 0, hidden: int = 32) -> None:
        super().__init__()
        effects, heads = features + 2 + _LEARNED_EFFECTS, outputs + _LEARNED_EFFECTS + 2

        def constant(value: float, *shape: int) -> Tensor:
            return torch.full((members, *shape), value, dtype=torch.float64)

        def normal(deviation: float, *shape: int) -> Tensor:
            return deviation * torch.randn(members, *shape, dtype=torch.float64)

        self.linear = nn.Parameter(constant(0, 1 + features, outputs))
        self.first = nn.Parameter(normal(1 / math.sqrt(features), 1 + features, hidden))
        self.second = nn.Parameter(normal(0.01, hidden, heads))
        self.spread_slopes = nn.Parameter(constant(0, features, 2))  # of log a and log σ
        self.log_effects = nn.Parameter(constant(math.log(0.3 / math.sqrt(features)), 1, effects))
        self.factors = nn.Parameter(normal(0.3, effects, _FACTORS))
        self.log_inverse_lengths = nn.Parameter(constant(-0.5 * math.log(features), 1, features))
        self.log_spreads = nn.Parameter(constant(math.log(0.4), 1, 3))  # the smooth kernel, the rough one, the noise
        self.log_freedom = nn.Parameter(constant(math.log(10), 1, 1))
        with torch.no_grad():
            self.log_effects[..., 0] = 0
            self.log_effects[..., -_LEARNED_EFFECTS:] = math.log(0.3)
        self.register_buffer("knots", torch.full((curves, PIECES), NO_KNOT, dtype=torch.float64))  # where pieces start
        self.register_buffer("pieces", constant(0, curves, PIECES, 2, outputs))  # their intercepts and slopes
        self.register_buffer("uses_network", constant(1, 1, 1))
        self.register_buffer("gates", constant(1, 1, features))  # scale the inputs of h, a and σ
        self.register_buffer("mean_size", constant(1, 1, 1))  # keeps m(x) near 1 in φ
        self.register_buffer("bounds", torch.zeros(2, curves, dtype=torch.float64))  # of those features in training
        self.register_buffer("drift", constant(0, 2 * curves, 1))  # see `extrapolation`

    @property
    def freedom(self) -> Tensor:
        """The degrees of freedom of a task's variance factor, less 2, as (members, 1, 1)."""
        return 0.5 + self.log_freedom.exp()

    def trend(self, x: Tensor) -> Tensor:
        """The mean without the network, for rows (members or 1, rows, features)."""
        line, (members, curves, _, _, outputs) = self.linear[:, :1] + x @ self.linear[:, 1:], self.pieces.shape
        if not curves:
            return line
        values, knots = x[..., :curves], self.knots.flatten()
        piece = (PIECES * torch.arange(curves, device=x.device)).expand(values.shape)
        for power in reversed(range(PIECES.bit_length() - 1)):  # a binary search, which ONNX has no operation for
            piece = piece + 2**power * (values > knots[piece + 2**power])
        piece = piece + curves * PIECES * torch.arange(members, device=x.device)[:, None, None]
        intercepts, slopes = self.pieces.reshape(-1, 2, outputs)[piece].unbind(-2)
        return line + (intercepts + slopes * values[..., None]).sum(-2)

    def extrapolation(self, x: Tensor) -> Tensor:
        """The variance of the mean outside the training range, as (members, tasks, rows, 1).

        At a distance d past the range, the uncertain slope adds a multiple of d², and bends to come one of d³.
        """
        curved = torch.where(x.isnan(), 0.0, x)[..., : self.knots.shape[0]]
        distance = (self.bounds[0] - curved).relu() + (curved - self.bounds[1]).relu()
        square = distance * distance
        return torch.cat([square, square * distance], -1) @ self.drift[:, None]

    def forward(self, x: Tensor, trend: Tensor | None = None) -> Terms:
        """Evaluate the members at x (members or 1, tasks, rows, features). `trend` saves computing it again."""
        members, outputs, rows = self.linear.shape[0], self.linear.shape[2], x.flatten(1, 2)
        bounded = 3 * self.gates * (rows / 3).tanh()
        hidden = (self.first[:, :1] + bounded @ self.first[:, 1:]).tanh()
        network = self.uses_network * (hidden @ self.second)
        mean = (self.trend(rows) if trend is None else trend.flatten(1, 2)) + network[..., :outputs]
        level = mean[..., :1] / self.mean_size if outputs == 1 else torch.zeros_like(mean[..., :1])
        basis = [torch.ones_like(level), rows.expand(members, -1, -1), level, network[..., outputs:-2]]
        effects = torch.cat(basis, -1) * self.log_effects.exp()
        local = 4 * ((bounded @ self.spread_slopes + network[..., -2:]) / 4).tanh()
        parts = (
            mean,
            torch.cat([effects, effects @ self.factors], -1),
            rows * self.log_inverse_lengths.exp(),
            (self.log_spreads[..., :2] + local[..., :1]).exp(),
            (2 * (self.log_spreads[..., 2:] + local[..., 1:])).exp() + _NOISE_FLOOR,
        )
        return Terms(*(part.reshape(members, x.shape[1], x.shape[2], part.shape[-1]) for part in parts))
