"""Saving and restoring the global random generators of PyTorch, NumPy and Python, and separate streams of them."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HELD_OUT_SEED = 2_718_281_829  # any number that nobody trains with

State = tuple[dict[str, Tensor], dict[str, Any]]  # plain tensors and JSON


def capture(device: torch.device) -> State:
    numpy_state: Any = np.random.get_state()
    name, keys, *rest = numpy_state
    return _capture_torch(device), {"python": random.getstate(), "numpy": [name, keys.tolist(), *rest]}


def restore(device: torch.device, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
    _restore_torch(device, tensors)
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["numpy"]))


class Stream:
    """A separate random stream, seeded by `key`. While it is `active`, the global generators draw from it."""

    def __init__(self, device: torch.device, *key: int) -> None:
        self._device = device
        self._key = key
        self.state: State | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        before = capture(self._device)
        try:
            if self.state is None:
                _seed(self._device, self._first_seed())
            else:
                restore(self._device, *self.state)
            yield
            self.state = capture(self._device)
        finally:
            restore(self._device, *before)

    @contextlib.contextmanager
    def active_in_torch(self) -> Iterator[None]:
        """Like `active`, but for PyTorch's generators only, at a tenth of the cost."""
        if self.state is None:
            with self.active():
                yield
            return
        before = _capture_torch(self._device)
        try:
            _restore_torch(self._device, self.state[0])
            yield
            self.state = _capture_torch(self._device), self.state[1]
        finally:
            _restore_torch(self._device, before)

    def _first_seed(self) -> int:
        return int(np.random.SeedSequence(self._key).generate_state(1)[0])


@contextlib.contextmanager
def set_apart(device: torch.device) -> Iterator[None]:
    """Use a fixed seed inside the block, and restore the generators afterwards so that training is unaffected."""
    before = capture(device)
    try:
        _seed(device, _HELD_OUT_SEED)
        yield
    finally:
        restore(device, *before)


def _seed(device: torch.device, seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


def _capture_torch(device: torch.device) -> dict[str, Tensor]:
    tensors = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        tensors[device.type] = torch.get_device_module(device).get_rng_state(device)
    return tensors


def _restore_torch(device: torch.device, tensors: dict[str, Tensor]) -> None:
    torch.set_rng_state(tensors["cpu"])
    if device.type != "cpu" and device.type in tensors:
        torch.get_device_module(device).set_rng_state(tensors[device.type], device)
