"""How much an input is like a classifier's examples, going by its distance to the nearest class."""

import torch
from torch import Tensor, nn

from fewstep.heads.balanced import class_means


class Familiarity(nn.Module):
    """From features to the share of held-out examples that were farther from every class, between 0 and 1.

    A true member's value is about uniform, so rejecting those below 0.05 loses about 5% of the members. Past the
    farthest held-out example it keeps falling, so that strangers can still be ranked.

    Args:
        means: (classes, features).
        sizes: the number of examples behind each mean.
        reference: the distances of held-out examples, ascending.
        groups: how many of those are independent.
    """

    means: Tensor
    sizes: Tensor
    reference: Tensor

    def __init__(self, means: Tensor, sizes: Tensor, reference: Tensor, groups: int) -> None:
        super().__init__()
        self.groups = groups
        for name, tensor in {"means": means, "sizes": sizes, "reference": reference}.items():
            self.register_buffer(name, tensor)

    @classmethod
    def of(cls, features: Tensor, y: Tensor, reference: Tensor, groups: int) -> "Familiarity":
        return cls(*_present(features, y), reference.to(features).sort().values, groups)

    @property
    def lowest_rate(self) -> float:
        """Below this share of members, the held-out examples cannot say where to reject."""
        return 1 / (self.groups + 1)

    def forward(self, features: Tensor) -> Tensor:
        distance, tiny = _distance(features.flatten(1), self.means, self.sizes), 1e-30
        starts = torch.cat([self.reference.new_zeros(1), self.reference[:-1]])
        passed = ((distance[:, None] - starts) / (self.reference - starts).clamp_min(tiny)).clamp(0.0, 1.0).sum(1)
        share = 1 - passed / (len(self.reference) + 1)
        return share * ((self.reference[-1] + tiny) / (distance + tiny)).clamp_max(1.0)


def class_distance(features: Tensor, y: Tensor, queries: Tensor) -> Tensor:
    """The queries' distances to the nearest class of these examples, as `Familiarity` measures them."""
    return _distance(queries.flatten(1), *_present(features, y))


def _present(features: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    means, sizes = class_means(features.flatten(1), y)
    return means[sizes > 0], sizes[sizes > 0]


def _distance(queries: Tensor, means: Tensor, sizes: Tensor) -> Tensor:
    """A member's squared distance to the mean of n others goes with 1 + 1/n, which is divided out."""
    centre = means.mean(0)
    queries, means = queries - centre, means - centre
    squares = queries.square().sum(1, keepdim=True) - 2 * queries @ means.T + means.square().sum(1)
    return (squares / (1 + 1 / sizes)).amin(1).relu()
