"""bfloat16 for the products in a model's layers. Weights, sums, decompositions and solves keep their type."""

import logging
import timeit
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewstep.engine.native.convolution import Geometry, convolution
from fewstep.engine.native.memory import pixels

log = logging.getLogger("fewstep")

Precision = Literal["fp32", "bf16"]

_LAYERS = (F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


class HalfProducts(TorchFunctionMode):
    """While active, dense layers and convolutions take bfloat16 operands. The model gets float32 back."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _LAYERS or not args or args[0].dtype != torch.float32:
            return func(*args, **(kwargs or {}))
        return func(*map(_halved, args), **{name: _halved(value) for name, value in (kwargs or {}).items()}).float()


def _halved(value: Any) -> Any:
    return value.bfloat16() if isinstance(value, Tensor) and value.dtype == torch.float32 else value


def warn_if_slower(convolutional: bool, native: bool) -> None:
    """Time a typical layer on this CPU, both ways. The result decides nothing but the warning."""
    ratio = _seconds(torch.bfloat16, convolutional, native) / _seconds(torch.float32, convolutional, native)
    if ratio > 1:
        log.warning(
            "On this CPU a %s takes %.1f times as long in bf16 as in fp32. Use the precision fp32.",
            "convolution" if convolutional else "dense layer",
            ratio,
        )


def _seconds(dtype: torch.dtype, convolutional: bool, native: bool) -> float:
    x = pixels(torch.ones(8, 64, 14, 14, dtype=dtype)) if convolutional else torch.ones(128, 256, dtype=dtype)
    weight = torch.ones((64, 64, 3, 3) if convolutional else (256, 256), dtype=dtype)
    geometry = Geometry((1, 1), (1, 1), (1, 1), 1, x.shape, weight.shape)

    def layer() -> Tensor:
        if not convolutional:
            return F.linear(x, weight)
        return convolution(x, weight, geometry) if native else F.conv2d(x, weight, padding=1)

    return min(timeit.repeat(layer, number=1, repeat=10))
