"""Deciding, from outside a model, which statistics its BatchNorm layers use."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from fewstep.data.episode import Inputs, count_examples
from fewstep.errors import FewstepError

Normalization = Literal["support", "transductive", "running"]

# By a layer's name: (2, channels), the mean and variance, for each time that one forward pass calls the layer.
Statistics = Mapping[str, Sequence[Tensor]]


def queries_use_support(normalization: str, queries: Inputs) -> bool:
    """Whether queries use the support set's statistics. A single query does so even when transductive."""
    return normalization == "support" or (normalization == "transductive" and count_examples(queries) == 1)


@wrap_torch_function(lambda x, *_: (x,))
def normalize(
    x: Tensor, given: tuple[Tensor, ...] | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """BatchNorm under a `given` mean and variance or the batch's own, and those two, stacked."""
    per_channel, others = (-1, *[1] * (x.ndim - 2)), [0, *range(2, x.ndim)]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(others) if given is None else given[0]
    centred = wide - mean.view(per_channel)
    variance = (centred * centred).mean(others) if given is None else given[1]
    scale = (variance + eps).rsqrt()
    y = centred * (scale if weight is None else scale * weight).view(per_channel)
    return (y if bias is None else y + bias.view(per_channel)).to(x.dtype), torch.stack([mean, variance])


class BatchStatistics(TorchFunctionMode):
    """While active, `F.batch_norm` uses `given` statistics, or else each batch's own, which are kept in `seen`.

    Stored statistics are never updated. Catching the function, not the module, also serves BatchNorm's subclasses.
    With `fused`, for a pass that is differentiated once, PyTorch's own faster kernel does the work and nothing is kept.
    """

    def __init__(self, tensors: Mapping[str, Tensor], given: Statistics | None = None, fused: bool = False) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._given = given
        self._fused = fused
        self._calls: Counter[str] = Counter()
        self.seen: dict[str, list[Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if self._fused and x.numel() > x.shape[1]:
            return F.batch_norm(x, None, None, weight, bias, training=True, eps=eps)
        # A layer is known by a tensor that it owns. Those that own none are told apart by the order of their calls.
        layer = self._names.get(id(running_mean)) or self._names.get(id(weight), "")
        given = None if self._given is None else self._given_for(self._given, layer, running_mean, running_var)
        y, statistics = normalize(x, given, weight, bias, eps)
        if given is None:
            self.seen.setdefault(layer, []).append(statistics)
        return y

    def _given_for(
        self, given: Statistics, layer: str, running_mean: Tensor | None, running_var: Tensor | None
    ) -> tuple[Tensor, ...]:
        # Control flow can send queries through a layer more often than the support set went, or where it never did.
        if calls := given.get(layer):
            self._calls[layer] += 1
            return calls[min(self._calls[layer], len(calls)) - 1].unbind()
        if running_mean is None or running_var is None:
            raise FewstepError(
                "A query reached a BatchNorm layer that the support set did not, and that stores no statistics. "
                "Give the layer track_running_stats=True, or use normalization='transductive'."
            )
        return running_mean, running_var
