"""Sending tensors to a device without waiting for it."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary memory waits for all that a card has queued. One from pinned memory joins the queue."""
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
