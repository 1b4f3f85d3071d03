"""fewstep's exceptions, helpers that word their remedies, and checks of arguments."""

import contextlib
import difflib
import logging
import math
import numbers
from collections.abc import Collection, Iterator, Mapping


class FewstepError(ValueError):
    """An error that the user can correct. The message gives the cause and the remedy."""


class DivergenceError(FewstepError):
    """A loss or a gradient stopped being finite."""


class MissingExtraError(FewstepError):
    """An optional library is not installed."""


class WriteError(FewstepError):
    """A file could not be written."""


# While a command runs, its flags by the name of the setting. Not a ContextVar, which worker threads would not see.
_flags: Mapping[str, str] | None = None
_keywords: Collection[str] = ()  # while a function such as `fewstep.train` runs, the settings that it takes


@contextlib.contextmanager
def command_line(flags: Mapping[str, str]) -> Iterator[None]:
    """Word messages for the user of a command that has these flags, and not for a Python caller."""
    global _flags
    before, _flags = _flags, flags
    try:
        yield
    finally:
        _flags = before


@contextlib.contextmanager
def keyword_settings(names: Collection[str]) -> Iterator[None]:
    """Word messages for the caller of a Python function that takes these settings as keyword arguments."""
    global _keywords
    before, _keywords = _keywords, names
    try:
        yield
    finally:
        _keywords = before


Wording = tuple[Mapping[str, str] | None, Collection[str]]


def current_wording() -> Wording:
    """How messages are worded, for `set_wording` in a process that works for this one."""
    return _flags, _keywords


def set_wording(wording: Wording) -> None:
    global _flags, _keywords
    _flags, _keywords = wording


def option(name: str, python: str | None = None) -> str:
    """Spell a setting for the caller: --image-size for a command, and `image_size` in Python.

    `python` is another spelling for Python: a lower-level function's argument, or a value such as "uneven=True".
    """
    if _flags is not None:
        return _flags.get(name, "--" + name.replace("_", "-"))
    return f"`{name if python is None or (name in _keywords and '=' not in python) else python}`"


def advice(for_command: str, for_python: str = "") -> str:
    """Choose between a remedy for a command's user and one for a Python caller."""
    return for_python if _flags is None else for_command


def has_flag(name: str) -> bool:
    """Whether the running command or function takes this setting. `evaluate` cannot change `ways`, for example."""
    return name in (_keywords if _flags is None else _flags)


@contextlib.contextmanager
def missing_extra(extra: str, what: str) -> Iterator[None]:
    """Turn an ImportError inside the block into a message that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(f"{what} needs {error.name}. Install it with: pip install 'fewstep[{extra}]'") from None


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


@contextlib.contextmanager
def quiet_log() -> Iterator[None]:
    """Drop the library's messages, while it repeats work that has given them once."""
    log = logging.getLogger("fewstep")
    log.addFilter(drop := lambda record: False)
    try:
        yield
    finally:
        log.removeFilter(drop)
