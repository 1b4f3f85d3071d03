"""The running statistics by which a policy standardises its observations."""

import torch
from torch import Tensor, nn


class ObservationStatistics(nn.Module):
    """(x − mean)/√(variance + ε), as in Gymnasium's NormalizeObservation. A forward pass changes nothing."""

    mean: Tensor
    variance: Tensor
    epsilon: Tensor
    count: Tensor  # of the observations so far

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("epsilon", torch.tensor(1e-8))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation()

    def deviation(self) -> Tensor:
        return (self.variance + self.epsilon).sqrt()

    def sums(self, observations: Tensor) -> Tensor:
        """(3, size), in float64: the rows' number, and their sum and sum of squares about the mean. These add up."""
        centred = observations.double() - self.mean
        return torch.stack([torch.ones_like(centred).sum(0), centred.sum(0), centred.square().sum(0)])

    def include(self, sums: Tensor) -> None:
        """Become the statistics of the observations so far together with those that gave `sums`."""
        added, first, second = sums
        total = self.count + added
        shift = first / total
        self.variance.copy_(((self.count * self.variance.double() + second) / total - shift.square()).clamp_min(0))
        self.mean.copy_(self.mean + shift)
        self.count.copy_(total[0])
