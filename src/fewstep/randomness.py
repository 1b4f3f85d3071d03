"""Saving and restoring the global random generators of PyTorch, NumPy and Python, and separate streams of them."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HELD_OUT_SEED = 2_718_281_829  # any number that nobody trains with
_GENERATORS = threading.RLock()  # they are global, so threads take turns with their streams

State = tuple[dict[str, Tensor], dict[str, Any]]  # plain tensors and JSON


def capture(device: torch.device) -> State:
    return _capture_torch(device), _capture_python()


def restore(device: torch.device, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
    _restore_torch(device, tensors)
    _restore_python(state)


class Stream:
    """A separate random stream, seeded by `key`. While it is `active`, the global generators draw from it."""

    def __init__(self, device: torch.device, *key: int) -> None:
        self._device = device
        self._key = key
        self.rewind()

    def rewind(self) -> None:
        self._in_torch: dict[str, Tensor] | None = None
        self._in_python: dict[str, Any] | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        before = _capture_python()
        try:
            if self._in_python is None:
                _seed_python(self._first_seed())
            else:
                _restore_python(self._in_python)
            with self.active_in_torch():
                yield
            self._in_python = _capture_python()
        finally:
            _restore_python(before)

    @contextlib.contextmanager
    def active_in_torch(self) -> Iterator[None]:
        """Like `active`, but for PyTorch's generators only, at a tenth of the cost."""
        with _GENERATORS:
            before = _capture_torch(self._device)
            try:
                if self._in_torch is None:
                    _seed_torch(self._device, self._first_seed())
                else:
                    _restore_torch(self._device, self._in_torch)
                yield
                self._in_torch = _capture_torch(self._device)
            finally:
                _restore_torch(self._device, before)

    def _first_seed(self) -> int:
        return int(np.random.SeedSequence(self._key).generate_state(1)[0])


@contextlib.contextmanager
def set_apart(device: torch.device) -> Iterator[None]:
    """Use a fixed seed inside the block, and restore the generators afterwards so that training is unaffected."""
    before = capture(device)
    try:
        _seed_python(_HELD_OUT_SEED)
        _seed_torch(device, _HELD_OUT_SEED)
        yield
    finally:
        restore(device, *before)


def _seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def _capture_python() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    name, keys, *rest = numpy_state
    return {"python": random.getstate(), "numpy": [name, keys.tolist(), *rest]}


def _restore_python(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["numpy"]))


def _seed_torch(device: torch.device, seed: int) -> None:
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
