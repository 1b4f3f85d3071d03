"""The global random generators of PyTorch, NumPy and Python, as plain tensors and JSON."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


def capture(device: torch.device) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        tensors[device.type] = torch.get_device_module(device).get_rng_state(device)
    numpy_state: Any = np.random.get_state()
    name, keys, *rest = numpy_state
    return tensors, {"python": random.getstate(), "numpy": [name, keys.tolist(), *rest]}


def restore(device: torch.device, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
    torch.set_rng_state(tensors["cpu"])
    if device.type != "cpu" and device.type in tensors:
        torch.get_device_module(device).set_rng_state(tensors[device.type], device)
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["numpy"]))


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Whatever is drawn inside leaves the generators as they were."""
    before = capture(device)
    try:
        yield
    finally:
        restore(device, *before)
