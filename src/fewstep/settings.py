"""Declaring a setting, which is at once a flag, a key of a recipe file and a keyword argument."""

import dataclasses
import math
import numbers
import os
from typing import Any, Literal, get_args, get_origin

from fewstep.errors import FewstepError, check_choice, option


def setting(default: Any, text: str, low: float = 0, high: float = math.inf, *, placeholder: str = "NAME") -> Any:
    """A dataclass field with its help text, the limits of a number, and the word that stands for a text in the help.

    Upper limits are far above real use. They turn a slip of the finger into a message.
    """
    return dataclasses.field(default=default, metadata={"help": text, "range": (low, high), "placeholder": placeholder})


def settings_of(owner: Any) -> dict[str, dataclasses.Field[Any]]:
    """The settings of a dataclass by name, with those that it inherits."""
    return {field.name: field for field in dataclasses.fields(owner) if "help" in field.metadata}


def checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """The value in the setting's own type. A value of another type, or out of range, is refused."""
    kind: Any = field.type
    name = option(field.name)
    if get_origin(kind) is Literal:
        check_choice(name, normal_spelling(value), get_args(kind))
        return normal_spelling(value)
    if get_origin(kind) is tuple:
        patterns = [value] if isinstance(value, str) else value
        if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
            raise FewstepError(f"{name} must be a list of names, not {value!r}.")
        return tuple(patterns)
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind in (int, float) and isinstance(value, numbers.Real) and not isinstance(value, bool):
        low, high = field.metadata["range"]
        if not low <= value <= min(high, 1e300):
            limits = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
            raise FewstepError(f"{name} must be {limits}, not {value!r}.")
        if kind(value) == value:
            return kind(value)
    if type(value) is not kind:
        expected = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes"}[kind]
        remedy = " Leave out the quotes." if isinstance(value, str) else ""
        raise FewstepError(f"{name} must be {expected}, not {value!r}.{remedy}")
    return value


def normal_spelling(choice: Any) -> Any:
    """A choice may be typed in any letter case, and with underscores for hyphens."""
    return choice.lower().replace("_", "-") if isinstance(choice, str) else choice
