"""Adam's update of a small model in two calls: one measures the gradients, and one applies them."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from fewstep.engine.native.library import available, call

BETAS, EPSILON = (0.9, 0.999), 1e-8

_MOST_WEIGHTS = 2**18  # past this, PyTorch's threaded update is faster


class NativeAdam:
    """Works in place on `columns`: the weights, their gradients, the two moments, and the counts of steps.

    `in_rule` and `decaying` hold the indices of the weights that have the rule's rate, and that decay.
    """

    def __init__(self, columns: Sequence[Sequence[Tensor]], in_rule: Container[int], decaying: Container[int]) -> None:
        self._weights = list(columns[0])
        self._addresses = list(map(Tensor.data_ptr, self._weights))
        rows = [
            [*map(Tensor.data_ptr, row), row[0].numel(), index in in_rule, index in decaying]
            for index, row in enumerate(zip(*columns, strict=True))
        ]
        self._table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        self._norms = torch.empty(len(rows), dtype=torch.float64, device="cpu")
        self._dtype = self._weights[0].dtype
        tensors = [tensor for column in columns[:4] for tensor in column]
        self.applies = (
            self._dtype in (torch.float32, torch.float64)
            and all(each.is_cpu and each.dtype == self._dtype and each.is_contiguous() for each in tensors)
            and sum(map(Tensor.numel, self._weights)) <= _MOST_WEIGHTS
            and available("adam")
        )

    def is_current(self) -> bool:
        """Whether the weights are still where they were."""
        return list(map(Tensor.data_ptr, self._weights)) == self._addresses

    def norms(self) -> list[float]:
        call("adam", "gradient_norms", self._dtype, self._table, self._norms, len(self._weights))
        return self._norms.tolist()

    def update(self, scale: float, model_rate: float, rule_rate: float, weight_decay: float) -> None:
        """Apply `scale` times the gradients."""
        numbers = map(float, (scale, model_rate, rule_rate, weight_decay, *BETAS, EPSILON))
        call("adam", "adam", self._dtype, self._table, len(self._weights), *numbers)
        torch.autograd.graph.increment_version(self._weights)
