"""Other spellings of a model's layers, equal in value, whose derivatives are faster.

Each layer is computed when it is called, and what it was made from is noted. When a pool or a ReLU arrives after a
BatchNorm, the whole block is computed again from that note, in one kernel. In a trace this wastes nothing: the earlier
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
from fewstep.engine.native.normalize import Form, normalized, statistics_of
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
    form: Form


@dataclass(frozen=True)
class _Recipe:
    """`z` plus `bias`, or else `z` under `norm`."""

    z: Tensor
    bias: Tensor | None = None
    stem: Stem | None = None
    norm: _Norm | None = None

    def value(self) -> Tensor:
        if (norm := self.norm) is None:
            return self.z if self.bias is None else self.z + self.bias.view(-1, 1, 1)
        if self.stem is not None and norm.form.pooled:
            return self.stem.block(norm.statistics, norm.gamma, norm.beta, norm.form, self.z.dtype)
        return normalized(self.z, norm.statistics, norm.gamma, norm.beta, norm.form)


@dataclass(frozen=True)
class _Note:
    shown: Tensor  # what the model holds: in the type and the layout that PyTorch would have given it
    value: Tensor
    recipe: _Recipe
    stamp: tuple[object, ...]


class FastLayers(TorchFunctionMode):
    """While active, layers go through the forms below wherever those apply. Each gives None where it does not.

    Args:
        fusing: join layers into blocks, which pays in a trace only.
        half: convolutions multiply in bfloat16, and a block's activations stay in it.
    """

    def __init__(self, fusing: bool = True, half: bool = False) -> None:
        super().__init__()
        self._fusing, self._half = fusing, half
        self._notes: dict[int, _Note] = {}
        self._forms: dict[object, Callable[..., Any]] = {
            F.conv2d: self._conv2d,
            F.batch_norm: self._batch_norm,
            normalization.normalize: self._normalize,
            gap.scale: spectral.scale,
        }
        if fusing:
            self._forms |= dict.fromkeys((F.max_pool2d, torch.max_pool2d), self._max_pool2d)
            self._forms |= dict.fromkeys((F.relu, torch.relu, Tensor.relu), self._relu)
            self._forms |= dict.fromkeys((torch.relu_, Tensor.relu_), lambda x: self._relu(x, True))
            self._forms[F.leaky_relu] = self._leaky_relu

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        form = self._forms.get(func)
        if form is not None and args and (result := form(*args, **(kwargs or {}))) is not None:
            return result
        if func in _CHANGE_THE_GRADIENT:
            self._notes.pop(id(args[0]), None)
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
        note, dtype = self._note(x), torch.bfloat16 if self._half and x.dtype == torch.float32 else x.dtype
        source = (x if note is None else note.value).to(dtype)
        z = convolution(pixels(source) if x.is_cpu else source, weight.to(dtype), geometry)
        first = self._fusing and geometry.is_3x3 and x.shape[1] <= MAX_INPUTS and not x.requires_grad
        stem = Stem(x, weight, geometry.padding[0]) if first else None
        return self._show(_Recipe(z, bias, stem), x, suggest_memory_format(weight) == torch.channels_last)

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
        note = self._note(x)
        before = note.recipe if note is not None and note.recipe.norm is None else _Recipe(pixels(x))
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
        norm = _Norm(of_z, gamma, beta, Form(float(eps), 1.0, False, given is None))
        return self._show(_Recipe(before.z, None, before.stem, norm), x), of_x

    def _relu(self, x: Tensor, inplace: bool = False) -> Tensor | None:
        return self._leaky_relu(x, 0.0, inplace)

    def _leaky_relu(self, x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor | None:
        note = self._note(x)
        if note is None or note.recipe.norm is None or note.recipe.norm.form.slope != 1 or negative_slope < 0:
            return None
        recipe = _reformed(note.recipe, slope=float(negative_slope))
        if not inplace:
            return self._show(recipe, x)
        value = recipe.value()
        return self._remember(F.leaky_relu_(x, negative_slope) if negative_slope else x.relu_(), value, recipe)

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
        note = self._note(x)
        if note is None or note.recipe.norm is None or note.recipe.norm.form.pooled or min(x.shape[2:]) < 2:
            return None
        shape = (_two(kernel_size), _two(stride or kernel_size), _two(padding), _two(dilation))
        if shape != ((2, 2), (2, 2), (0, 0), (1, 1)) or ceil_mode or return_indices:
            return None
        return self._show(_reformed(note.recipe, pooled=True), x)

    def _show(self, recipe: _Recipe, like: Tensor, channels_last: bool = False) -> Tensor:
        """The layout decides what a model may `view`, and where dropout's draws land."""
        value = recipe.value()
        if not like.is_cpu:  # PyTorch's convolution chose it, and cuDNN in float64 and MIOpen drop channels-last
            return self._remember(value.to(like.dtype), value, recipe)
        layout = torch.channels_last if channels_last else suggest_memory_format(like)
        return self._remember(value.to(like.dtype).contiguous(memory_format=layout), value, recipe)

    def _remember(self, shown: Tensor, value: Tensor, recipe: _Recipe) -> Tensor:
        if not self._fusing:
            self._notes.clear()  # the next layer may use this one, and no more is kept alive
        self._notes[id(shown)] = _Note(shown, value, recipe, _stamp(shown, recipe))
        return shown

    def _note(self, x: Tensor) -> _Note | None:
        note = self._notes.get(id(x))
        return note if note is not None and note.stamp == _stamp(x, note.recipe) else None


def _stamp(shown: Tensor, recipe: _Recipe) -> tuple[object, ...]:
    """What must be unchanged for a recipe to give the same value and gradient again."""
    return shown._version, recipe.z._version, recipe.stem and recipe.stem.x._version, torch.is_grad_enabled()


def _reformed(recipe: _Recipe, **changes: Any) -> _Recipe:
    assert recipe.norm is not None
    return replace(recipe, norm=replace(recipe.norm, form=recipe.norm.form._replace(**changes)))


def _is_native(x: Tensor) -> bool:
    return x.is_cpu and x.ndim == 4 and x.dtype in _NATIVE_TYPES and x.numel() > 0


def _two(value: Any) -> tuple[int, ...]:
    return (_pair(value) * 2)[:2]
