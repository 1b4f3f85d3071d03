"""A linear mixed model, as a baseline: y = Xβ + Zb + noise, with each group's b drawn from N(0, G)."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

_ROUNDS = 20
_INNER_ROUNDS = 10


class MixedModel(NamedTuple):
    """X is 1 and all features. Z is 1 and the features numbered in `slopes`."""

    slopes: list[int]
    weights: Tensor  # β
    effects: Tensor  # G
    noise: Tensor  # its variance

    @classmethod
    def fit(cls, x: Tensor, y: Tensor, group: Tensor, slopes: list[int]) -> Self:
        """Maximise the likelihood: β by generalised least squares, and G and the noise by expectation maximisation."""
        x, centre, count = _with_ones(x), y.mean(), int(group.max()) + 1
        z, y = x[:, [0, *(1 + slope for slope in slopes)]], y - centre

        def by_group(values: Tensor) -> Tensor:
            """Zᵀ·values for each group."""
            sums = [
                values.new_zeros(count, values.shape[1]).index_add(0, group, each[:, None] * values) for each in z.T
            ]
            return torch.stack(sums, 1)

        zz, zx, zy, xx, xy = by_group(z), by_group(x), by_group(y[:, None]), x.T @ x, x.T @ y
        noise, identity = y.var() + 1e-30, torch.eye(z.shape[1], dtype=x.dtype)
        effects, least = noise * identity, 1e-12 * noise
        for _ in range(_ROUNDS):
            shrink = torch.linalg.solve(effects @ zz + noise * identity, effects.expand_as(zz))
            shrunk = (shrink @ zx).flatten(0, 1).T
            gram = xx - shrunk @ zx.flatten(0, 1)
            ridge = torch.diag(1e-9 * xx.diagonal() + 1e-12)  # the levels of a category are collinear
            weights = torch.linalg.solve(gram + ridge, xy - shrunk @ zy.flatten())
            square, projected = (y - x @ weights).square().sum(), zy - zx @ weights[:, None]
            for _ in range(_INNER_ROUNDS):
                shrink = torch.linalg.solve(effects @ zz + noise * identity, effects.expand_as(zz))
                own = shrink @ projected
                second = own @ own.mT + noise * shrink
                effects = second.mean(0)
                noise = ((square - 2 * (own * projected).sum() + (zz * second).sum()) / len(y)).maximum(least)
        weights[0] += centre
        return cls(slopes, weights, effects, noise)

    def predict(self, support_x: Tensor, support_y: Tensor, query_x: Tensor) -> Tensor:
        known, asked, random = _with_ones(support_x), _with_ones(query_x), [0, *(1 + slope for slope in self.slopes)]
        z = known[:, random]
        system = self.effects @ z.T @ z + self.noise * torch.eye(len(random), dtype=z.dtype)
        own = torch.linalg.solve(system, self.effects @ z.T @ (support_y - known @ self.weights))
        return asked @ self.weights + asked[:, random] @ own


def _with_ones(x: Tensor) -> Tensor:
    return torch.cat([torch.ones_like(x[:, :1]), x], 1).double()
