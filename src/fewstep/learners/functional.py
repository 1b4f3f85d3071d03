"""Running an unchanged model with other weights."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by name. A tied tensor appears once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


@contextlib.contextmanager
def holding(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Put `tensors` in the place of the model's own, under every name that those have, and then put them back."""
    standing_in = {id(own): tensors[name] for name, own in tensors_of(model).items()}
    slots: list[tuple[Any, str, Tensor]] = [
        (store, key, own)
        for module in model.modules()
        for store in (module._parameters, module._buffers)
        for key, own in store.items()
        if own is not None
    ]
    for store, key, own in slots:
        store[key] = standing_in[id(own)]
    try:
        yield
    finally:
        for store, key, own in slots:
            store[key] = own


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
    """A module's hooks and plain attributes, and the members of those that are lists, tuples or dicts."""
    for name, value in vars(module).items():
        if name not in ("_parameters", "_buffers", "_modules"):
            yield from (
                value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            )


def copy_with(model: ModuleT, tensors: Mapping[str, Tensor]) -> ModuleT:
    """A deep copy of the model that holds `tensors` themselves as its parameters and buffers, ties kept."""
    memo: dict[int, Any] = {id(own): tensors[name] for name, own in tensors_of(model).items()}
    cells: list[tuple[CellType, CellType]] = []
    for value in (value for module in model.modules() for value in loose_values(module)):
        if isinstance(value, Tensor) and not value.is_leaf:  # left by the last pass: deepcopy refuses its graph
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType) and value.__closure__ and id(value) not in memo:
            # deepcopy shares functions, so a lambda or a hook that closes over `self` would go on using the original.
            closure = tuple(CellType() for _ in value.__closure__)
            twin = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, closure)
            twin.__kwdefaults__ = value.__kwdefaults__
            memo[id(value)] = functools.update_wrapper(twin, value)
            cells += zip(value.__closure__, closure, strict=True)
    copied = copy.deepcopy(model, memo)
    for old, new in cells:
        with contextlib.suppress(ValueError):  # an empty cell stays empty
            new.cell_contents = memo.get(id(old.cell_contents), old.cell_contents)
    return copied
