"""Keeping a model away from PyTorch's kernels whose second derivative is missing or wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

_NO_CHECKPOINTING = (
    "fewstep cannot adapt a model under activation checkpointing or other saved-tensor hooks: "
    "the recomputation would use the weights from before adapting. Turn it off for this model."
)


@contextlib.contextmanager
def differentiable_kernels(model: nn.Module) -> Iterator[None]:
    """While active, the model computes the same values, by operations that can be differentiated twice and traced."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTING))
        modules = list(model.modules())
        if any(isinstance(module, nn.RNNBase) for module in modules):
            stack.enter_context(_off(torch.backends.cudnn, "enabled"))
            stack.enter_context(_off(torch.backends.mkldnn, "enabled"))
        if any(map(_is_weight_norm, modules)):
            stack.enter_context(_PlainWeightNorm())
        for module in modules:
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                stack.enter_context(_off(module, "sparse"))
        yield


@contextlib.contextmanager
def _off(owner: object, switch: str) -> Iterator[None]:
    before = getattr(owner, switch)
    setattr(owner, switch, False)
    try:
        yield
    finally:
        setattr(owner, switch, before)


def _is_weight_norm(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()  # noqa: SLF001
    return isinstance(module, _WeightNorm) or any(isinstance(hook, WeightNorm) for hook in hooks)


class _PlainWeightNorm(TorchFunctionMode):
    """Computes weight norm without the fused kernel, whose second derivative takes the norm for a constant."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_weight_norm if func is torch._weight_norm else func)(*args, **(kwargs or {}))  # noqa: SLF001


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))
