"""Faster implementations of a model's convolutions, BatchNorm, pooling and ReLU, and of GAP's step.

Each layer is computed when it is called, and its inputs are remembered. When a pool or a ReLU arrives after a
BatchNorm, the whole block is computed again from those, in one kernel. In a trace this wastes nothing: the earlier
results are dropped unless something else uses them. So a model needs no particular structure, and can be anyone's.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from fewstep.engine.native import spectral
from fewstep.engine.native.convolution import Geometry, convolution
from fewstep.engine.native.memory import pixels
from fewstep.engine.native.normalize import BlockOptions, normalized, statistics_of
from fewstep.engine.native.stem import MAX_INPUTS, Stem
from fewstep.learners import normalization
from fewstep.rules import gap

_NATIVE_TYPES = (torch.float32, torch.float64)
_CHANGE_THE_GRADIENT = (Tensor.register_hook, Tensor.retain_grad, Tensor.requires_grad_, Tensor.detach_)


@dataclass(frozen=True)
class _Norm:
    statistics: Tensor
    gamma: Tensor
    beta: Tensor
    options: BlockOptions


@dataclass(frozen=True)
class _Block:
    """How to compute an activation: `z` plus `bias`, or else `z` under `norm`."""

    z: Tensor
    bias: Tensor | None = None
    stem: Stem | None = None
    norm: _Norm | None = None

    def value(self) -> Tensor:
        if (norm := self.norm) is None:
            return self.z if self.bias is None else self.z + self.bias.view(-1, 1, 1)
        if self.stem is not None and norm.options.pooled:
            return self.stem.block(norm.statistics, norm.gamma, norm.beta, norm.options, self.z.dtype)
        return normalized(self.z, norm.statistics, norm.gamma, norm.beta, norm.options)


@dataclass(frozen=True)
class _Origin:
    """The block that a tensor came from."""

    visible: Tensor  # what the model holds: in the type and the layout that PyTorch would have given it
    value: Tensor
    block: _Block
    versions: tuple[object, ...]


class FastLayers(TorchFunctionMode):
    """While active, layers go through the methods below. Each returns None where it does not apply.

    Args:
        fusing: join layers into blocks, which pays in a trace only.
        half: convolutions multiply in bfloat16, and a block's activations stay in it.
    """

    def __init__(self, fusing: bool = True, half: bool = False) -> None:
        super().__init__()
        self._fusing, self._half = fusing, half
        self._origins: dict[int, _Origin] = {}
        self._replacements: dict[object, Callable[..., Any]] = {
            F.conv2d: self._conv2d,
            F.batch_norm: self._batch_norm,
            normalization.normalize: self._normalize,
            gap.scale: spectral.scale,
        }
        if fusing:
            self._replacements |= dict.fromkeys((F.max_pool2d, torch.max_pool2d), self._max_pool2d)
            self._replacements |= dict.fromkeys((F.relu, torch.relu, Tensor.relu), self._relu)
            self._replacements |= dict.fromkeys((torch.relu_, Tensor.relu_), lambda x: self._relu(x, True))
            self._replacements[F.leaky_relu] = self._leaky_relu

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        replacement = self._replacements.get(func)
        if replacement is not None and args and (result := replacement(*args, **(kwargs or {}))) is not None:
            return result
        if func in _CHANGE_THE_GRADIENT:
            self._origins.pop(id(args[0]), None)
        return func(*args, **(kwargs or {}))

    def _conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[1] * groups or x.dtype != weight.dtype:
            return None
        if isinstance(padding, str):
            reach = [(size - 1) * gap for size, gap in zip(weight.shape[2:], _two(dilation), strict=True)]
            if padding != "valid" and (_two(stride) != (1, 1) or any(each % 2 for each in reach)):
                return None
            padding = 0 if padding == "valid" else [each // 2 for each in reach]
        geometry = Geometry(_two(stride), _two(padding), _two(dilation), groups, x.shape, weight.shape)
        if not x.numel() or any(x.shape[i] + 2 * geometry.padding[i - 2] < weight.shape[i] for i in (2, 3)):
            return None
        origin, dtype = self._origin_of(x), torch.bfloat16 if self._half and x.dtype == torch.float32 else x.dtype
        source = (x if origin is None else origin.value).to(dtype)
        z = convolution(pixels(source) if x.is_cpu else source, weight.to(dtype), geometry)
        first = self._fusing and geometry.is_3x3 and x.shape[1] <= MAX_INPUTS and not x.requires_grad
        stem = Stem(x, weight, geometry.padding[0]) if first else None
        return self._expose(_Block(z, bias, stem), x, suggest_memory_format(weight) == torch.channels_last)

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
    ) -> Tensor | None:
        stored = None if running_mean is None or running_var is None else (running_mean, running_var)
        if not _is_native(x) or (x.numel() == x.shape[1] if training else stored is None):
            return None
        if (result := self._normalize(x, None if training else stored, weight, bias, eps)) is None:
            return None
        if training and stored is not None:
            count, (mean, variance) = x.numel() // x.shape[1], result[1].detach()
            stored[0].lerp_(mean, momentum)
            stored[1].lerp_(variance * (count / (count - 1)), momentum)
        return result[0]

    def _normalize(
        self, x: Tensor, given: tuple[Tensor, ...] | None, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor] | None:
        vectors = [vector for vector in (weight, bias, *(given or ())) if vector is not None]
        if not _is_native(x) or any(v.dtype != x.dtype or v.shape != x.shape[1:2] for v in vectors):
            return None
        origin = self._origin_of(x)
        before = origin.block if origin is not None and origin.block.norm is None else _Block(pixels(x))
        # A convolution's bias moves the mean, and nothing else.
        shift = None if before.bias is None else torch.stack([before.bias, torch.zeros_like(before.bias)])
        if given is None:
            of_z = statistics_of(before.z) if before.stem is None else before.stem.statistics()
            of_x = of_z if shift is None else of_z + shift
        else:
            of_x = torch.stack(given)
            of_z = of_x if shift is None else of_x - shift
        gamma = x.new_ones(x.shape[1]) if weight is None else weight
        beta = x.new_zeros(x.shape[1]) if bias is None else bias
        norm = _Norm(of_z, gamma, beta, BlockOptions(float(eps), 1.0, False, given is None))
        return self._expose(_Block(before.z, None, before.stem, norm), x), of_x

    def _relu(self, x: Tensor, inplace: bool = False) -> Tensor | None:
        return self._leaky_relu(x, 0.0, inplace)

    def _leaky_relu(self, x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor | None:
        origin = self._origin_of(x)
        if origin is None or origin.block.norm is None or origin.block.norm.options.slope != 1 or negative_slope < 0:
            return None
        block = _with_options(origin.block, slope=float(negative_slope))
        if not inplace:
            return self._expose(block, x)
        value = block.value()
        return self._remember(F.leaky_relu_(x, negative_slope) if negative_slope else x.relu_(), value, block)

    def _max_pool2d(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor | None:
        origin = self._origin_of(x)
        if origin is None or origin.block.norm is None or origin.block.norm.options.pooled or min(x.shape[2:]) < 2:
            return None
        shape = (_two(kernel_size), _two(stride or kernel_size), _two(padding), _two(dilation))
        if shape != ((2, 2), (2, 2), (0, 0), (1, 1)) or ceil_mode or return_indices:
            return None
        return self._expose(_with_options(origin.block, pooled=True), x)

    def _expose(self, block: _Block, like: Tensor, channels_last: bool = False) -> Tensor:
        """Compute a block in PyTorch's own layout, which decides what a model may `view` and where dropout falls."""
        value = block.value()
        if not like.is_cpu:  # PyTorch's convolution chose it, and cuDNN in float64 and MIOpen drop channels-last
            return self._remember(value.to(like.dtype), value, block)
        layout = torch.channels_last if channels_last else suggest_memory_format(like)
        return self._remember(value.to(like.dtype).contiguous(memory_format=layout), value, block)

    def _remember(self, visible: Tensor, value: Tensor, block: _Block) -> Tensor:
        if not self._fusing:
            self._origins.clear()  # the next layer may use this one, and no more is kept alive
        self._origins[id(visible)] = _Origin(visible, value, block, _versions(visible, block))
        return visible

    def _origin_of(self, x: Tensor) -> _Origin | None:
        origin = self._origins.get(id(x))
        return origin if origin is not None and origin.versions == _versions(x, origin.block) else None


def _versions(visible: Tensor, block: _Block) -> tuple[object, ...]:
    """Return what must stay the same for a block to give the same value and gradient again."""
    return visible._version, block.z._version, block.stem and block.stem.x._version, torch.is_grad_enabled()  # noqa: SLF001


def _with_options(block: _Block, **changes: Any) -> _Block:
    assert block.norm is not None
    return replace(block, norm=replace(block.norm, options=block.norm.options._replace(**changes)))


def _is_native(x: Tensor) -> bool:
    return x.is_cpu and x.ndim == 4 and x.dtype in _NATIVE_TYPES and x.numel() > 0


def _two(value: Any) -> tuple[int, ...]:
    """Return a size or a stride as (height, width)."""
    return (_pair(value) * 2)[:2]
