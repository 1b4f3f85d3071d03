"""Faster kernels for a frozen transformer on a CPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewstep.devices import faster_dense_layers
from fewstep.engine.native.library import available, call

_SMALLEST = 2**16  # elements in the queries. Less is not worth building a kernel for

_has_kernel = functools.cache(functools.partial(available, "attention"))


@contextlib.contextmanager
def fast_inference() -> Iterator[None]:
    """Use oneDNN's dense layers, and fewstep's attention if there is a compiler, where no gradient is needed."""
    with faster_dense_layers(), _NativeAttention():
        yield


class _NativeAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention and len(args) == 3 and not torch.is_grad_enabled():
            options = dict(kwargs or {})
            mask, scale = options.pop("attn_mask", None), options.pop("scale", None)
            if not any(options.values()) and _suits(*args, mask, scale) and _has_kernel():
                return attention(*args, mask, scale)
        return func(*args, **(kwargs or {}))


def _suits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> bool:
    if not all(type(each) is Tensor and each.is_cpu and each.dtype == torch.float32 for each in (query, key, value)):
        return False
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, (query, key, value))):  # noqa: SLF001
        return False
    if query.ndim != 4 or key.shape != value.shape or key.shape != (*query.shape[:2], key.shape[-2], query.shape[3]):
        return False
    plain = mask is None or (mask.dtype == torch.bool and mask.ndim == 4 and mask.shape[1] == 1)
    return plain and (scale is None or scale > 0) and max(query.numel(), key.numel()) >= _SMALLEST


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """`scaled_dot_product_attention` on (batch, heads, tokens, width), with one mask for all heads."""
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    tensors = [each.transpose(1, 2).contiguous() for each in (query, key, value)]
    attended = query.new_empty(0) if mask is None else mask.expand(batch, 1, queries, keys).contiguous()
    out, factor = query.new_empty(batch, queries, heads, width), float(scale or width**-0.5)
    call("attention", "attend", torch.float32, *tensors, attended, out, batch, queries, keys, heads, width, factor)
    return out.transpose(1, 2)
