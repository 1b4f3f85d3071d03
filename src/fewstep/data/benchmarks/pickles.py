"""Reading benchmark pickles without running code from them.

A pickle calls whatever it names. Here it can name plain containers and stand-ins for NumPy's constructors, which build
arrays of numbers or text and nothing else: NumPy's own would also take object pointers from the file.
"""

import collections
import pickle
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fewstep.errors import FewstepError

DOWNLOAD_AGAIN = "If it was downloaded, it may be cut short or an error page: download it again."


class _RefusedError(Exception):
    """A pickle asked for something that is not allowed. The message names it."""


class _Type:
    def __init__(self, code: str, *flags: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufSU":
            raise _RefusedError(f"an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        version, shape, kind, fortran, contents = state
        super().__setstate__((version, shape, _dtype(kind), fortran, contents))


def _dtype(kind: object) -> np.dtype[Any]:
    if type(kind) is not _Type:
        raise _RefusedError("an array of no known type")
    return kind.dtype


def _from_buffer(contents: bytes, kind: _Type, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.frombuffer(contents, _dtype(kind)).reshape(shape, order=order).view(_Array)


def _scalar(kind: _Type, contents: bytes | str) -> object:
    return np.frombuffer(contents.encode("latin1") if isinstance(contents, str) else contents, _dtype(kind)).item()


_ALLOWED: dict[str, Any] = {
    "numpy.ndarray": None,  # only ever an argument of _reconstruct
    "numpy.dtype": lambda *arguments: _Type(*arguments),
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0, np.uint8),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 spells bytes
    "builtins.bytes": lambda: b"",
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
    **{f"builtins.{kind.__name__}": kind for kind in (list, tuple, dict, set, frozenset)},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known_as = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if known_as not in _ALLOWED:
            raise _RefusedError(f"{module}.{name}"[:200])
        return _ALLOWED[known_as]


def load_record(file: IO[bytes], location: str) -> dict[str, Any]:
    """Load a dict that Python 2 or 3 pickled, with its keys as text."""
    try:
        record = _Unpickler(file, encoding="latin1").load()
    except _RefusedError as error:
        raise FewstepError(
            f"{location} is refused: it names {error}, and a data pickle may hold only NumPy arrays and plain "
            "containers. Nothing in it was run. Use the benchmark's original file, or class folders."
        ) from None
    except Exception as error:  # a damaged pickle can fail in any way
        raise FewstepError(f"{location} is not a whole pickle ({type(error).__name__}). {DOWNLOAD_AGAIN}") from error
    if not isinstance(record, dict):
        raise FewstepError(f"{location} holds a {type(record).__name__}, not the benchmark's dict of arrays.")
    return {text(key): value for key, value in record.items() if isinstance(key, str | bytes)}


def text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)
