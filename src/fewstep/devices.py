"""Using the hardware: uploading tensors, choosing precision and kernels, and a fallback for float64."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

WITHOUT_FLOAT64 = ("mps",)  # types of device

_SMALLEST_FOR_ONEDNN = 2**16  # weights in a layer. Below that, preparing the call takes longer than it saves

_lock = threading.Lock()
_open_blocks: list[Callable[[], None]] = []  # one per open `exact_cudnn` block: restores the original settings


def to_float64(tensor: Tensor) -> Tensor:
    """Convert to float64, moving to the CPU if the device lacks it. `cast_like` converts a result back."""
    return (tensor.cpu() if tensor.device.type in WITHOUT_FLOAT64 else tensor).double()


def cast_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Compute `tensor.to(like)` without putting float64 on a device that lacks it, even in the backward pass."""
    return tensor.to(like.device).double() if like.dtype == torch.float64 else tensor.to(like.dtype).to(like.device)


@contextlib.contextmanager
def exact_cudnn() -> Iterator[None]:
    """Make cuDNN use full float32 and deterministic algorithms, as a context manager or a decorator.

    By default cuDNN rounds its operands to TF32's ten bits. Matrix products do so only if the user asks, so they are
    left alone. The settings are global, and are restored when the last thread leaves.
    """
    with _lock:
        _open_blocks.append(_open_blocks[0] if _open_blocks else _make_exact())
    try:
        yield
    finally:
        with _lock:
            restore = _open_blocks.pop()
            if not _open_blocks:
                restore()


def _make_exact() -> Callable[[], None]:
    cudnn: Any = torch.backends.cudnn
    try:
        allow_tf32 = cudnn.allow_tf32
    except RuntimeError:  # it cannot be read once the user has set `fp32_precision`, and is then at its default
        allow_tf32 = True
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.deterministic, cudnn.benchmark

    def apply(tf32: bool, conv: str, rnn: str, deterministic: bool, benchmark: bool) -> None:
        cudnn.allow_tf32 = tf32  # PyTorch's older switch and its two newer ones must agree, or `cudnn.flags` raises
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv, rnn
        cudnn.deterministic, cudnn.benchmark = deterministic, benchmark

    apply(False, "ieee", "ieee", deterministic=True, benchmark=False)
    return lambda: apply(allow_tf32, *before)


def mixed_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Multiply in bfloat16 on a CPU that has instructions for it. In tuning, the rounding does no harm."""
    fast = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001
    return torch.autocast("cpu", torch.bfloat16) if fast else contextlib.nullcontext()


def faster_dense_layers() -> contextlib.AbstractContextManager[Any]:
    """Give large dense layers to oneDNN, where no gradient is needed. PyTorch's own choice is slow on AMD's CPUs."""
    return _OneDnnLayers() if torch.backends.mkl.is_available() else contextlib.nullcontext()


class _OneDnnLayers(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and len(args) == 3 and not torch.is_grad_enabled():
            x, weight, _ = args
            plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.ndim > 1 and x.numel()
            if plain and weight.numel() >= _SMALLEST_FOR_ONEDNN:
                return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")  # noqa: SLF001
        return func(*args, **(kwargs or {}))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. For a GPU it goes through pinned memory, so as not to wait for queued work."""
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
