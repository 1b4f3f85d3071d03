"""The global random generators of PyTorch, NumPy and Python, as plain tensors and JSON."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HELD_OUT_SEED = 2_718_281_829  # any number that nobody trains with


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
def set_apart(device: torch.device) -> Iterator[None]:
    """What is drawn inside is the same every time, is not what training draws, and leaves training's draws alone."""
    before = capture(device)
    try:
        random.seed(_HELD_OUT_SEED)
        np.random.seed(_HELD_OUT_SEED)
        if device.type == "cpu":
            torch.default_generator.manual_seed(_HELD_OUT_SEED)
        else:
            torch.manual_seed(_HELD_OUT_SEED)
        yield
    finally:
        restore(device, *before)
