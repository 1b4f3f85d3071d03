"""Running an unchanged model with other weights."""

import contextlib
import copy
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fewstep.errors import FewstepError

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_PLAIN = (list, tuple, dict)
_REGISTERS = ("_parameters", "_buffers", "_modules")
_CARRIED = "_fewstep_carried"
_MAX_SEARCHED = 1024  # a longer list is data, such as a vocabulary


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by name. A tied tensor appears once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


@contextlib.contextmanager
def holding(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Temporarily replace the model's parameters and buffers by `tensors`, under every name and in plain lists."""
    substitutes = {id(own): tensors[name] for name, own in tensors_of(model).items()}
    slots: list[tuple[Any, str, Any, Any]] = []
    buffers: list[tuple[nn.Module, str, Tensor]] = []
    for module in model.modules():
        for store in (module._parameters, module._buffers):  # noqa: SLF001
            slots += [(store, key, own, substitutes[id(own)]) for key, own in store.items() if own is not None]
        buffers += [(module, key, substitutes[id(own)]) for key, own in module._buffers.items() if own is not None]  # noqa: SLF001
        for key, own in vars(module).items():
            if type(own) in _PLAIN and key not in _REGISTERS and (other := _replaced(own, substitutes)) is not own:
                slots += [] if key == "_flat_weights" else [(vars(module), key, own, other)]  # an RNN renews this
    for store, key, own, other in slots:
        store[key] = other
        if isinstance(own, Tensor) and vars(own) and other is not own:
            _copy_attributes(own, other)
    try:
        yield
        for module, key, held in buffers:
            if module.training and getattr(module._buffers.get(key), "shape", None) == held.shape:  # noqa: SLF001
                _check_in_place(module, key, held)
    finally:
        for store, key, own, _ in slots:
            store[key] = own


def _copy_attributes(own: Tensor, other: Tensor) -> None:
    """Copy the attributes that a user set on a weight, but not those that PyTorch sets on a trace's tensors."""
    if attributes := vars(own).get(_CARRIED, vars(own) if type(own) in (nn.Parameter, Tensor) else None):
        vars(other).update({**attributes, _CARRIED: attributes})


def _check_in_place(module: nn.Module, key: str, held: Tensor) -> None:
    if module._buffers[key] is not held:  # noqa: SLF001
        raise FewstepError(
            f"{type(module).__name__} assigns a new tensor to its buffer {key!r}, which would be lost with the task's "
            f"weights. Change it in place, as in self.{key}.copy_(value)."
        )


def _replaced(value: Any, substitutes: Mapping[int, Tensor], depth: int = 3) -> Any:
    """A copy of nested lists, tuples and dicts with other tensors in it, or the value itself if it holds none."""
    if type(value) not in _PLAIN or not depth or len(value) > _MAX_SEARCHED:
        return substitutes.get(id(value), value)
    old = list(value.values()) if isinstance(value, dict) else value
    new = [_replaced(member, substitutes, depth - 1) for member in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


@contextlib.contextmanager
def keeping_buffers(function: object) -> Iterator[None]:
    """Discard what `function` writes to its buffers inside the context, if it is a module."""
    if not isinstance(function, nn.Module) or not (copies := {n: b.clone() for n, b in function.named_buffers()}):
        yield
        return
    with holding(function, tensors_of(function) | copies):
        yield


@contextlib.contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turn training mode off for these modules, and restore each one's own setting afterwards."""
    switched = [module for module in modules if module.training]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True


def loose_values(module: nn.Module) -> Iterator[Any]:
    """A module's hooks and plain attributes, and the members of those that are nested lists, tuples or dicts."""
    for name, value in vars(module).items():
        if name not in _REGISTERS:
            yield from _members(value)


def _members(value: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, _PLAIN) and depth:
        for member in dict.values(value) if isinstance(value, dict) else value:  # a subclass may load on demand
            yield from _members(member, depth - 1)
    else:
        yield value


def copy_with(model: ModuleT, tensors: Mapping[str, Tensor]) -> ModuleT:
    """A deep copy of the model that holds `tensors` themselves as its parameters and buffers, ties kept."""
    memo: dict[int, Any] = {id(own): tensors[name] for name, own in tensors_of(model).items()}
    for own in tensors_of(model).values():
        _copy_attributes(own, memo[id(own)])
    cells: list[tuple[CellType, CellType]] = []
    for value in (value for module in model.modules() for value in loose_values(module)):
        if isinstance(value, Tensor) and not value.is_leaf:  # left by the last pass: deepcopy refuses its graph
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType) and value.__closure__ and id(value) not in memo:
            # deepcopy shares functions, so a lambda or a hook that closes over `self` would go on using the original.
            closure = tuple(CellType() for _ in value.__closure__)
            duplicate = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, closure)
            duplicate.__kwdefaults__ = value.__kwdefaults__
            memo[id(value)] = functools.update_wrapper(duplicate, value)
            cells += zip(value.__closure__, closure, strict=True)
    copied = copy.deepcopy(model, memo)
    for old, new in cells:
        with contextlib.suppress(ValueError):  # an empty cell stays empty
            new.cell_contents = memo.get(id(old.cell_contents), old.cell_contents)
    return copied
