"""A multilayer perceptron."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from fewstep.models.layers import head


class MLP(nn.Module):
    """Dense layers with ReLU between them: (batch, ...) → (batch, outputs), or the features if `outputs` is None.

    Each example is flattened to `inputs` values. Parameters are named `body.*` and `head.*`.
    """

    def __init__(self, inputs: int, outputs: int | None, *, hidden: Sequence[int] = (40, 40)) -> None:
        super().__init__()
        sizes = [inputs, *hidden]
        self.body = nn.Sequential()
        for size_in, size_out in itertools.pairwise(sizes):
            self.body.extend([nn.Linear(size_in, size_out), nn.ReLU()])
        self.head = head(sizes[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x.flatten(1)))
