"""Checking quickly that many Python values are unchanged, and restoring them."""

import functools
import hashlib
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewstep.engine.errors import UntraceableError

MAX_COMPARED_BYTES = 2**22  # a graph holds a larger tensor by reference, and PyTorch's count of its changes is enough
MAX_ARRAY_BYTES = 2**26

layout_of = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class WatchList:
    """The values to check and restore. They are kept in columns, so that `holds` runs no Python for each.

    Attributes:
        checks: further conditions that `holds` checks.
        undoing: further functions that `restore` calls.
    """

    def __init__(self) -> None:
        self.checks: list[Callable[[], bool]] = []
        self.undoing: list[Callable[[], object]] = []
        self._collections: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._members: list[object] = []
        self._items: tuple[list[Any], ...] = ([], [], [])
        self._attributes: tuple[list[Any], ...] = ([], [], [])

    def holds(self) -> bool:
        """Whether every value is still the very one that was found. If not, an equal one may have taken its place."""
        (stores, keys, items), (owners, names, attributes) = self._items, self._attributes
        try:
            return (
                list(map(len, self._collections)) == self._lengths
                and all(map(operator.is_, itertools.chain.from_iterable(self._collections), self._members))
                and all(map(operator.is_, map(operator.getitem, stores, keys), items))
                and all(map(operator.is_, map(getattr, owners, names), attributes))
                and all(map(operator.call, self.checks))
            )
        except (LookupError, AttributeError, ValueError):  # deleted
            return False

    def restore(self) -> None:
        """Put back the values that were watched with a way to undo changes."""
        for undo in reversed(self.undoing):
            undo()

    def members(self, collection: Collection[Any]) -> list[object]:
        """Watch a collection's members, and return them."""
        found = list(collection)
        self._collections.append(collection)
        self._lengths.append(len(found))
        self._members += found
        return found

    def contents(self, container: Any) -> list[object]:
        """Watch and return a container's members, or a mapping's keys and then its values."""
        self.restoring(container)
        if isinstance(container, Mapping):
            base = _base_of(container)
            return [*self.members(base.keys(container)), *self.members(base.values(container))]
        return list(container) if isinstance(container, tuple | frozenset) else self.members(container)

    def restoring(self, container: object) -> None:
        """Have `restore` refill a mutable container with what it holds now."""
        if isinstance(container, dict | list | set | deque):
            contents = dict(_base_of(container).items(container)) if isinstance(container, dict) else list(container)
            self.undoing.append(functools.partial(_refill, container, contents))

    def item(self, store: Mapping[str, Any], key: str, value: Any) -> Any:
        """Watch that `store[key]` stays `value`, and return it."""
        for column, entry in zip(self._items, (store, key, value), strict=True):
            column.append(entry)
        return value

    def attribute(self, owner: object, name: str, *, restored: bool = False) -> Any:
        """Watch an attribute, and return it."""
        value = getattr(owner, name)
        for column, entry in zip(self._attributes, (owner, name, value), strict=True):
            column.append(entry)
        if restored:
            self.undoing.append(functools.partial(object.__setattr__, owner, name, value))
        return value

    def result(self, call: Callable[[], object]) -> object:
        """Watch that a call keeps returning the same object, and return it."""
        value = call()
        self.checks.append(lambda: call() is value)
        return value

    def tensor(self, tensor: Tensor) -> Hashable:
        """Watch a tensor, and return a digest of its values."""
        if tensor.layout != torch.strided or tensor.is_meta or tensor.nbytes > MAX_COMPARED_BYTES:
            version = 0 if tensor.is_inference() else tensor._version  # noqa: SLF001
            self.checks.append(lambda: tensor.is_inference() or tensor._version == version)  # noqa: SLF001
            return version
        old, content = tensor.detach().clone(), _bytes_of(tensor)
        self.checks.append(lambda: _bytes_of(tensor) == content)
        self.undoing.append(lambda: _bytes_of(tensor) == content or tensor.data.copy_(old))
        return hashlib.sha256(content).digest()

    def array(self, array: NDArray[Any]) -> Hashable:
        """Watch an array, and return a digest of its values."""
        if array.nbytes > MAX_ARRAY_BYTES:
            raise UntraceableError(f"it reads a NumPy array of {array.nbytes >> 20} MB")
        old = array.copy()

        def is_same() -> bool:
            return array.shape == old.shape and array.tobytes() == old.tobytes()

        self.checks.append(is_same)
        self.undoing.append(lambda: None if is_same() else np.copyto(array, old))
        return old.shape, hashlib.sha256(old.tobytes()).digest()


def _bytes_of(tensor: Tensor) -> bytes:
    """Return a tensor's layout and values. PyTorch's version counter misses writes through `.data` or NumPy."""
    flat = tensor.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return repr(layout_of(tensor)).encode() + flat.view(torch.uint8).numpy().tobytes()


def _base_of(mapping: Mapping[Any, Any]) -> Any:
    """The type whose methods read what is stored. A subclass's own may give copies, or load their items on demand."""
    return next(each for each in (OrderedDict, dict, MappingProxyType) if isinstance(mapping, each))


def _refill(container: Any, contents: Any) -> None:
    base = _base_of(container) if isinstance(container, dict) else None
    now = [*base.keys(container), *base.values(container)] if base else list(container)
    old = [*contents, *contents.values()] if isinstance(contents, dict) else contents
    if len(now) != len(old) or not all(map(operator.is_, now, old)):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)
