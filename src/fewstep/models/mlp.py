"""A multilayer perceptron."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from fewstep.models.layers import output_layer


class MLP(nn.Module):
    """Dense layers with ReLU between them, from (batch, ...) to (batch, outputs).

    Parameters are named `body.{0,2,…}.*` and `head.*`.

    Args:
        inputs: the number of values in one example, which is flattened.
        outputs: the size of the output, or None to return the last hidden layer.
        hidden: the width of each hidden layer.
    """

    def __init__(self, inputs: int, outputs: int | None, *, hidden: Sequence[int] = (40, 40)) -> None:
        super().__init__()
        sizes = [inputs, *hidden]
        self.body = nn.Sequential()
        for size_in, size_out in itertools.pairwise(sizes):
            self.body.extend([nn.Linear(size_in, size_out), nn.ReLU()])
        self.head = output_layer(sizes[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x.flatten(1)))
