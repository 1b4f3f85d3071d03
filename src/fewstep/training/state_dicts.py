"""Converting the `state_dict` of an optimiser or a scheduler to tensors and JSON, so that saving needs no pickle."""

import collections
import enum
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewstep.errors import FewstepError

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict, "dict": dict}
_CONSTANTS = (type, functools.partial, range, enum.Enum, torch.dtype, torch.device)


def pack(value: Any, tensors: dict[str, Tensor], owner: str) -> Any:
    """Return `value` as JSON, and add its tensors to `tensors`. All but plain values become `[type, contents]`.

    Functions and other constants are not saved: `unpack` takes them from the object that is being restored.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["numpy", [value.dtype.name, value.tolist()]]
    if inspect.isroutine(value) or isinstance(value, _CONSTANTS):
        return ["constant", None]
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value
        return ["tensor", key]
    for name, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            return [name, [[pack(k, tensors, owner), pack(v, tensors, owner)] for k, v in value.items()]]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, [pack(member, tensors, owner) for member in value]]
    raise FewstepError(
        f"The state of {owner} holds a {type(value).__name__}, which cannot be saved without pickle. "
        "Give the class a state_dict that returns only tensors, numbers, strings, lists and dicts."
    )


def unpack(packed: Any, tensors: Mapping[str, Tensor], current: Any) -> Any:
    """Undo `pack`. `current` is the value that the object being restored has in the same place, if any."""
    if not isinstance(packed, list):
        return packed
    kind, contents = packed
    if kind == "constant":
        return current
    if kind == "numpy":
        return np.array(contents[1], contents[0])[()]
    if kind == "tensor":
        return tensors[contents].to(current.device) if isinstance(current, Tensor) else tensors[contents]
    if kind in _MAPPINGS:
        known = current if isinstance(current, Mapping) else {}
        items = ((unpack(key, tensors, None), member) for key, member in contents)
        return _MAPPINGS[kind]({key: unpack(member, tensors, known.get(key)) for key, member in items})
    known = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
    return _SEQUENCES[kind](unpack(member, tensors, known.get(index)) for index, member in enumerate(contents))


def describe(value: Any) -> Any:
    """Return a readable JSON form of a setting, for comparing it with a checkpoint's."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): describe(member) for key, member in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(describe, value))
    return value if value is None or isinstance(value, int | float | str) else type(value).__name__
