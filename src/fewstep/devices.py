"""Using accelerators: uploading tensors, full float32 precision, and a fallback for float64."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

WITHOUT_FLOAT64 = ("mps",)  # types of device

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


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. For a GPU it goes through pinned memory, so as not to wait for queued work."""
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
