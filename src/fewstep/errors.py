"""The errors that fewstep raises on purpose, the wording of their remedies, and checks that raise them."""

import contextlib
import difflib
import math
import numbers
from collections.abc import Collection, Iterator, Mapping


class FewstepError(ValueError):
    """Something that the user can put right. The message gives the cause and the remedy."""


class DivergenceError(FewstepError):
    """A loss or a gradient stopped being finite."""


class WriteError(FewstepError):
    """A file could not be written."""


# While a command runs, its flags by the name of the setting. Not a ContextVar, which worker threads would not see.
_flags: Mapping[str, str] | None = None


@contextlib.contextmanager
def command_line(flags: Mapping[str, str]) -> Iterator[None]:
    """Word messages for the user of a command that has these flags, and not for a Python caller."""
    global _flags
    before, _flags = _flags, flags
    try:
        yield
    finally:
        _flags = before


def option(name: str, python: str | None = None) -> str:
    """A setting as the caller spells it: --image-size for a command, and `image_size` (or `python`) in Python."""
    if _flags is None:
        return f"`{python or name}`"
    return _flags.get(name, "--" + name.replace("_", "-"))


def advice(for_command: str, for_python: str = "") -> str:
    """The words that suit the caller, where a command and a Python function have different remedies."""
    return for_python if _flags is None else for_command


def has_flag(name: str) -> bool:
    """Whether a command is running that takes this setting. `evaluate` cannot change `ways`, for example."""
    return _flags is not None and name in _flags


@contextlib.contextmanager
def missing_extra(extra: str, what: str) -> Iterator[None]:
    """Around the imports of an optional dependency."""
    try:
        yield
    except ImportError as error:
        raise FewstepError(f"{what} needs {error.name}. Install it with: pip install 'fewstep[{extra}]'") from None


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise FewstepError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_rate(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise FewstepError(f"{name} must be a finite number of at least 0, not {value!r}.")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise FewstepError(f"{name} must be a finite number above 0, not {value!r}.")


def check_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise FewstepError(f"{name} must be a number from 0 to 1, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in tuple(choices):
        raise FewstepError(
            f"Unknown {name} {value!r}.{did_you_mean(value, choices)} Choose from: {', '.join(choices)}."
        )


def did_you_mean(value: object, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(str(value).lower(), choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
