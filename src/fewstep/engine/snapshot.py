"""Finding all the Python state that a trace takes for constant.

The search starts at the learner and at the globals of the user's functions that ran. It goes through containers and
closures, and through the attributes that those functions or PyTorch's own classes name.
"""

import builtins
import contextlib
import contextvars
import datetime
import enum
import functools
import gc
import itertools
import logging
import numbers
import operator
import os
import random
import re
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fewstep.engine.errors import UntraceableError
from fewstep.engine.user_functions import HEAP_TYPE, UserFunction, is_library, is_library_class, mentioned_by_libraries
from fewstep.engine.watch_list import WatchList, layout_of
from fewstep.learners.functional import tensors_of

MAX_VALUES = 100_000

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, type(...), torch.Size})
_VALUES = (
    *(np.generic, np.dtype, numbers.Number, re.Pattern, os.PathLike, datetime.date, datetime.timedelta),
    *(torch.dtype, torch.device, torch.finfo),
)
_UNCHANGING = (
    *(enum.Enum, logging.Logger, torch.layout, torch.memory_format, type(threading.Lock()), type(threading.RLock())),
    *(types.CodeType, types.GenericAlias, types.UnionType, type(NotImplemented)),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket, np.ufunc, operator.itemgetter),  # noqa: SLF001
)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, types.MappingProxyType)
_OUTSIDE = frozenset({"time", "datetime", "secrets", "uuid", "posix", "nt", "subprocess", "socket"})
_CACHED: type = type(functools.cache(int))

_has_hooks = operator.attrgetter("_backward_hooks")


class Snapshot:
    """The Python state that a step can read. Two snapshots with equal `description`s lead to the same trace.

    Raises:
        UntraceableError: the step reads something whose changes cannot be seen.
    """

    def __init__(self, root: object, functions: Iterable[UserFunction], *, caches: bool = True) -> None:
        """`root` is a learner, whose parameters and buffers are a trace's inputs, or a list of the user's functions."""
        self.tensors = list(tensors_of(root).values()) if isinstance(root, nn.Module) else []
        self.description: list[Hashable] = []
        self._watch = WatchList()
        self._caches = caches
        self._own = {id(tensor): place for place, tensor in enumerate(self.tensors)}
        self._seen: dict[int, tuple[int, object]] = {}  # it holds each object, so that no other gets the same id
        self._queue: deque[tuple[object, str]] = deque()  # each with the way to it, for messages
        self._path = ""
        self._names = {"__call__", "__getattr__", "__getitem__"}  # Python calls these without naming them
        self._every_name = False
        self._unread: list[tuple[object, dict[str, Any], str]] = []  # attributes that no function has named so far

        self._device = self.tensors[0].device.type if self.tensors else "meta"
        self._settings = self._torch_settings()
        if _is_autocasting(self._device):
            raise UntraceableError("autocast is on (precision='bf16' can be compiled)")
        if any(map(_has_hooks, self.tensors)):
            raise UntraceableError("a parameter has a gradient hook")
        self.description.append(repr(self._settings))
        self._follow([root], "learner")
        self._follow(_global_hooks(), "a global hook")
        for function in functions:
            self._add(function)
        self._search()

    def holds(self) -> bool:
        """Whether nothing has been touched. If something has, the description may still be the same."""
        return (
            self._watch.holds() and self._torch_settings() == self._settings and not any(map(_has_hooks, self.tensors))
        )

    def extend(self, function: UserFunction) -> None:
        """Add what a function can read, before it runs."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():  # noqa: SLF001
            self._add(function)
            for owner, unread, path in self._unread:
                self._path = path
                self._take_attributes(owner, unread)
            self._search()

    def restore(self) -> None:
        self._watch.restore()

    def _torch_settings(self) -> tuple[object, ...]:
        layouts = [*map(layout_of, self.tensors), *map(Tensor.stride, self.tensors)]
        return torch.get_default_dtype(), _is_autocasting(self._device), layouts

    def _add(self, function: UserFunction) -> None:
        self._names |= function.attributes
        self._every_name |= function.computes_names
        namespace = function.namespace
        found = [(sys.modules[name], name) for name in function.imports if name in sys.modules]
        for name in function.globals:
            if name in namespace:
                found.append((self._watch.item(namespace, name, namespace[name]), name))
                self._watch.undoing.append(functools.partial(namespace.__setitem__, name, namespace[name]))
            elif not callable(getattr(builtins, name, None)):
                self._watch.checks.append(functools.partial(_lacks, namespace, name))
                found.append((builtins, "builtins"))
        modules: set[int] = set()
        while found:  # of a library, only what this function itself names
            value, path = found.pop()
            self._follow([value], path)
            if isinstance(value, types.ModuleType) and is_library(value.__name__) and id(value) not in modules:
                modules.add(id(value))
                for name in sorted(function.attributes & vars(value).keys()):
                    found.append((self._watch.item(vars(value), name, vars(value)[name]), f"{path}.{name}"))

    def _follow(self, values: Iterable[object], path: str | None = None) -> None:
        self._queue += zip(values, itertools.repeat(path or self._path))

    def _search(self) -> None:
        while self._queue:
            if len(self.description) + len(self._queue) > MAX_VALUES:
                raise UntraceableError(f"it can read more than {MAX_VALUES:,} Python values")
            value, self._path = self._queue.popleft()
            if type(value) in _SCALARS:
                self.description.append(repr(value))  # which tells 1 from 1.0, and finds NaN equal to itself
            elif id(value) in self._seen:
                self.description.append(self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self._seen), value
                self.description.append(self._visit(value))

    def _visit(self, value: Any) -> Hashable:
        """Watch an object, queue its parts, and describe the rest of it."""
        kind = type(value)
        if issubclass(kind, Tensor) and not is_fake(value):
            self._follow(self._watch.contents(vars(value)) if vars(value) else self._watch.members(vars(value)))
        if id(value) in self._own:
            return "own", self._own[id(value)]
        if issubclass(kind, Tensor):
            if is_fake(value):
                raise UntraceableError("it keeps a tensor from one pass for the next")
            return _Same(value), self._watch.tensor(value)
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            return _Same(value), self._watch.array(value)
        if issubclass(kind, _VALUES):
            return repr(value)
        if issubclass(kind, _UNCHANGING) or kind is object or kind.__module__ == "typing" or _is_global_random(value):
            return _Same(value)
        if issubclass(kind, types.ModuleType):
            if not is_library(value.__name__):
                self._take_attributes(value, self._namespace(value), first=True)
            return _Same(value)
        if kind is types.FunctionType or not _is_plain(kind):
            return self._container(value) if issubclass(kind, _CONTAINERS) else self._builtin(value)
        return self._instance(value)

    def _instance(self, value: Any) -> Hashable:
        self._follow([self._watch.attribute(value, "__class__")])
        if isinstance(store := getattr(value, "__dict__", None), dict):
            self._watch.attribute(value, "__dict__")
            self._watch.restoring(store)
            self._take_attributes(value, self._namespace(value), first=True)
        for ancestor in type(value).__mro__:
            for name, member in vars(ancestor).items() if "__slots__" in vars(ancestor) else ():
                if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                    self._follow([self._watch.attribute(value, name, restored=True)])
        return "instance"

    def _container(self, value: Any) -> Hashable:
        keys = dict.keys(value) if isinstance(value, dict) else value if isinstance(value, set | frozenset) else ()
        if not self._own.keys().isdisjoint(map(id, keys)):
            raise UntraceableError(f"{self._path} has parameters as keys, and a trace has others in their place")
        self._follow(self._watch.contents(value))
        if not is_library_class(type(value)):
            self._instance(value)
        return type(value).__name__, len(value)

    def _builtin(self, value: Any) -> Hashable:
        """Visit a function, a class, or an object whose state is in C."""
        kind = type(value)
        if (
            value is np.load
            or value is torch.load
            or (callable(value) and getattr(value, "__module__", None) in _OUTSIDE)
        ):
            raise UntraceableError(f"it calls {value.__module__}.{value.__name__}, whose result can change")
        if isinstance(value, type):
            self._class(value)
        elif kind is types.FunctionType:
            return self._function(value)
        elif kind is types.CellType:
            with contextlib.suppress(ValueError):  # an empty one
                self._follow([self._watch.attribute(value, "cell_contents", restored=True)])
            return "cell"
        elif parts := next((parts for base, parts in _PARTS.items() if isinstance(value, base)), None):
            self._follow([getattr(value, name) for name in parts])
            return kind.__name__
        elif isinstance(value, types.SimpleNamespace | threading.local):
            return self._instance(value)
        elif kind is weakref.ref or kind is contextvars.ContextVar:
            self._follow([self._watch.result(value if kind is weakref.ref else functools.partial(value.get, None))])
        elif kind is _CACHED and not is_library(value.__module__):
            self._cache(value)
        elif callable(value) and hasattr(value, "__name__"):
            owner = getattr(value, "__self__", None)
            self._follow([owner if hasattr(type(owner), value.__name__) else None])
        elif not hasattr(kind, "__get__"):  # which is a field of a class
            where = self._path.replace("._modules", "[…]")
            raise UntraceableError(f"it reads a {kind.__name__} in {where}, whose changes cannot be seen")
        return _Same(value)

    def _class(self, kind: type) -> None:
        self._follow(kind.__bases__)
        if not is_library_class(kind):
            self._take_attributes(kind, self._namespace(kind), first=True)
        elif "forward" in vars(kind):
            self._follow([self._watch.item(vars(kind), "forward", vars(kind)["forward"])])

    def _function(self, function: types.FunctionType) -> Hashable:
        self._follow(function.__closure__ or ())
        if is_library(function.__globals__.get("__name__")):
            return _Same(function)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._follow([self._watch.attribute(function, name)])
        self._instance(function)
        return "function", id(function.__globals__)

    def _cache(self, cached: Any) -> None:
        """Visit a cached function. A trace may fill the cache, so its results are watched only afterwards."""
        self._watch.undoing.append(lambda: any(map(is_fake, tree_leaves(_held_by(cached)))) and cached.cache_clear())
        self._follow([cached.__wrapped__])
        if self._caches:
            held = _held_by(cached)
            self._watch.checks.append(lambda: {*map(id, _held_by(cached))} == {*map(id, held)})
            self._follow(held)

    def _namespace(self, owner: object) -> dict[str, Any]:
        """Copy an object's attributes, since a trace puts its own tensors there before the user's functions run."""
        self._watch.members(vars(owner).keys())
        return dict(vars(owner))

    def _take_attributes(self, owner: object, unread: dict[str, Any], first: bool = False) -> None:
        shared = isinstance(owner, type | types.ModuleType)
        always = mentioned_by_libraries(owner if isinstance(owner, type) else type(owner))
        for name, value in list(unread.items()):
            computed = self._every_name and not name.startswith("__") and not (shared and _is_definition(value))
            if name in self._names or name in always or (computed and not name.startswith(("_flat_", "_abc_"))):
                self.description.append(name)
                self._follow([self._watch.item(vars(owner), name, unread.pop(name))], f"{self._path}.{name}")
                if shared:
                    self._watch.undoing.append(functools.partial(_put_back, owner, name, value))
        if first:
            self._unread.append((owner, unread, self._path))


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _global_hooks() -> list[object]:
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def _is_autocasting(device: str) -> bool:
    return device != "meta" and torch.is_autocast_enabled(device)


def _is_plain(kind: type) -> bool:
    """Whether it is written in Python throughout, so that all its state is in attributes."""
    return all(
        ancestor.__flags__ & HEAP_TYPE and not isinstance(vars(ancestor).get("__new__"), types.BuiltinFunctionType)
        for ancestor in kind.__mro__[:-1]
    )


def _held_by(cached: Any) -> list[object]:
    """What `functools.cache` or `lru_cache` holds. A bounded one names its results itself, beside a dict of links."""
    held = [each for each in gc.get_referents(cached) if each is not vars(cached) and not isinstance(each, type)]
    kinds = [{type(value).__name__ for value in each.values()} if type(each) is dict else None for each in held]
    return [each for each, inner in zip(held, kinds, strict=True) if inner != {"_lru_list_elem"}]


def _is_definition(value: object) -> bool:
    return callable(value) or isinstance(value, types.ModuleType | property | classmethod)


def _is_global_random(value: object) -> bool:
    """Whether this is Python's or NumPy's global generator, which `trace` checks by itself."""
    return value is random._inst or value is np.random.mtrand._rand  # noqa: SLF001


def _lacks(namespace: Mapping[str, Any], name: str) -> bool:
    return name not in namespace


def _put_back(owner: object, name: str, value: object) -> None:
    if vars(owner).get(name) is not value:
        setattr(owner, name, value)
