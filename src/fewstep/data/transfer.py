"""Sending tensors to a device without waiting for it."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. For a GPU it goes through pinned memory, so as not to wait for queued work."""
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
