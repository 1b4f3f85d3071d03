"""Running an unchanged model with other weights."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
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


def copy_with(model: ModuleT, tensors: Mapping[str, Tensor]) -> ModuleT:
    """A deep copy of the model that holds `tensors` themselves as its parameters and buffers, ties kept."""
    memo: dict[int, Any] = {id(own): tensors[name] for name, own in tensors_of(model).items()}
    for module in model.modules():
        for value in vars(module).values():
            # Such as the weight that a hook computed in the last pass: deepcopy refuses a tensor with a graph.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)
