"""Calling a model on inputs that may be a dict or a tuple, and reading the output of a Hugging Face model."""

import inspect
from collections.abc import Mapping
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor, nn

from fewstep.data.episode import Inputs
from fewstep.errors import FewstepError


def call_model(model: nn.Module, x: Inputs) -> Any:
    """Return the model's predictions. Of a Hugging Face output that has `logits`, they are the logits.

    The signature of `forward` decides how a dict or a tuple is passed: see `_takes_keywords` and `_takes_members`.
    """
    if isinstance(x, Tensor):
        output = model(x)
    elif isinstance(x, Mapping) and _takes_keywords(_signature(model), x):
        output = model(**x)
    elif isinstance(x, tuple | list) and _takes_members(_signature(model), len(x)):
        output = model(*x)
    else:
        output = model(x)
    return output["logits"] if is_hugging_face_output(output) and "logits" in output else output


def is_hugging_face_output(output: object) -> bool:
    """Whether this is a `transformers.utils.ModelOutput`. It does not import transformers."""
    return isinstance(output, dict) and any(
        kind.__name__ == "ModelOutput" and kind.__module__.startswith("transformers.") for kind in type(output).__mro__
    )


def _signature(model: nn.Module) -> Signature:
    """The signature of `forward`. A wrapper that takes `*args, **kwargs`, as peft's do, has that of its one child."""
    signature = inspect.signature(model.forward)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if kinds == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD] and len(children := list(model.children())) == 1:
        return _signature(children[0])
    return signature


def _takes_keywords(signature: Signature, x: Mapping[Any, Inputs]) -> bool:
    """A dict is passed as keywords if its keys are parameters of `forward`, and otherwise as the one argument."""
    names = _parameter_names(signature)
    as_keywords, as_one = _binds(signature, (), x), _binds(signature, (x,), {})
    matches = len(set(names).intersection(x))
    if as_keywords and (matches or not as_one):
        return True
    if as_one and matches < 2 and (names or not as_keywords):
        return False
    raise FewstepError(
        f"The inputs have the keys {list(x)}, and the model's forward takes {_listed(signature)}. "
        "Make the keys the names of its parameters, or give it one parameter that takes the whole dict."
    )


def _takes_members(signature: Signature, count: int) -> bool:
    """A tuple is passed in the one way that fits `forward`: an argument for each member, or the whole as one."""
    as_members, as_one = _binds(signature, range(count), {}), _binds(signature, (None,), {})
    if as_members != as_one or (as_one and count == 1):
        return not as_one
    raise FewstepError(
        f"The inputs are a tuple of {count}, and the model's forward takes {_listed(signature)}, which would accept "
        f"{'both' if as_one else 'neither'} the tuple {'and' if as_one else 'nor'} its members. "
        "Give a dict whose keys are the names of its parameters."
    )


def _binds(signature: Signature, arguments: Any, keywords: Mapping[Any, Any]) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _parameter_names(signature: Signature) -> list[str]:
    variable = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    return [name for name, parameter in signature.parameters.items() if parameter.kind not in variable]


def _listed(signature: Signature) -> str:
    return f"({', '.join(signature.parameters)})"
