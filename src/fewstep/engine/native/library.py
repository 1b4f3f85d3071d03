"""Building the kernels for this CPU, once, and calling them."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fewstep.engine.errors import NO_COMPILER, CannotCompileError
from fewstep.errors import WriteError
from fewstep.files import cache_folder, write_whole

log = logging.getLogger("fewstep")

F = TypeVar("F", bound=Callable[..., Any])

TYPES = {
    torch.float32: ["-DREAL=float"],
    torch.float64: ["-DREAL=double"],
    torch.bfloat16: ["-DREAL=float", "-DBF16"],
}
FUNCTIONS: dict[object, Callable[..., Any]] = {}  # by operator: the same, without the dispatcher's overhead

_SOURCES = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fPIC"]
_FLAGS += ["-fno-trapping-math"]  # or a loop that chooses between two values is not vectorised
_FLAGS += ["-fvisibility=hidden"]  # the builds for each type use the same names
_OPERATORS = torch.library.Library("fewstep", "FRAGMENT")


class Call(NamedTuple):
    source: str
    kernel: str
    dtype: torch.dtype
    arguments: tuple[Tensor | int | float, ...]


_recorded: ContextVar[list[Call] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording_kernels() -> Iterator[list[Call]]:
    """List the kernels that are called on a trace's tensors."""
    calls: list[Call] = []
    token = _recorded.set(calls)
    try:
        yield calls
    finally:
        _recorded.reset(token)


def operator(function: F) -> F:
    """Make a function one node of a trace. It allocates its results and `call`s a kernel, which a trace skips."""
    name = function.__name__
    _OPERATORS.define(name + torch.library.infer_schema(function, mutates_args=()))
    _OPERATORS.impl(name, function, "CPU")
    torch.library.register_fake(f"fewstep::{name}", function, lib=_OPERATORS)
    registered = getattr(torch.ops.fewstep, name).default
    FUNCTIONS[registered] = function
    return cast(F, registered)


def call(source: str, kernel: str, dtype: torch.dtype, *arguments: Tensor | int | float) -> None:
    """Tensors go as pointers, and the number of threads is added. The kernel runs without Python's lock."""
    if isinstance(arguments[0], torch._subclasses.FakeTensor):  # noqa: SLF001
        load(source, dtype)  # so that a failure to build shows while there is still another path to take
        if (calls := _recorded.get()) is not None:
            calls.append(Call(source, kernel, dtype, arguments))
        return
    function = getattr(load(source, dtype), kernel)
    if function.argtypes is None:
        kinds = {float: ctypes.c_double, int: ctypes.c_int64, bool: ctypes.c_int64}
        function.argtypes = [kinds.get(type(value), ctypes.c_void_p) for value in (*arguments, 1)]
    function(*[v.data_ptr() if isinstance(v, Tensor) else v for v in arguments], torch.get_num_threads())


def available(source: str = "winograd") -> bool:
    try:
        load(source, torch.float32)
    except CannotCompileError:
        return False
    return True


@functools.cache
def load(source: str, dtype: torch.dtype) -> ctypes.CDLL:
    return build(source, (_SOURCES / f"{source}.cpp").read_text(encoding="utf-8"), dtype)


def build(name: str, text: str, dtype: torch.dtype) -> ctypes.CDLL:
    """Compile C++, which may include the headers in this folder, unless the result is in the cache."""
    command, machine = _compiler()
    command = [*command, *TYPES[dtype]]
    included = [path.read_text(encoding="utf-8") for path in sorted(_SOURCES.glob("*.h"))]
    key = hashlib.sha256(repr((command, machine, text, included)).encode()).hexdigest()[:20]
    kept = cache_folder() / "kernels" / f"{name}-{key}.so"
    with contextlib.suppress(OSError):
        contents = kept.read_bytes()
        if contents == _sealed(contents[:-32]):  # loading a damaged library would crash
            return ctypes.CDLL(str(kept))
    # Windows cannot delete a library that is loaded. So the kept copy is the one to load, unless there is none.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = Path(folder) / kept.name
        source = built.with_name(f"{name}.cpp")
        source.write_text(text, encoding="utf-8")
        _run([*command, "-shared", "-I", str(_SOURCES), str(source), "-o", str(built)])
        try:
            write_whole(kept, _sealed(built.read_bytes()))
            return ctypes.CDLL(str(kept))
        except (WriteError, OSError):
            log.debug("The kernels cannot be cached, or not be loaded from there.", exc_info=True)
        try:
            return ctypes.CDLL(str(built))
        except OSError as error:
            raise CannotCompileError(f"the kernels were built but cannot be loaded: {error}") from error


def _sealed(contents: bytes) -> bytes:
    return contents + hashlib.sha256(contents).digest()


@functools.cache
def _compiler() -> tuple[list[str], str]:
    """The command, and the macros that it defines, which name its version and this CPU's instructions."""
    names = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["g++", "clang++"]
    found = next((words for words in map(_words, names) if shutil.which(words[0])), None)
    if found is None:
        raise CannotCompileError(NO_COMPILER)
    macros = _run([*found, *_FLAGS, "-dM", "-E", "-x", "c++", os.devnull])
    # GCC shares PyTorch's pool of threads. Clang would start a second one, so its kernels take one thread each.
    return [*found, *_FLAGS, *([] if "__clang__" in macros else ["-fopenmp"])], macros


def _words(command: str) -> list[str]:
    """A program's path as it is, spaces and all, or a command line. On Windows a backslash escapes nothing."""
    if shutil.which(command):
        return [command]
    try:
        return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)
    except ValueError as error:
        raise CannotCompileError(f"CXX is not a command line ({error})") from None


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise CannotCompileError(f"{command[0]} could not build the kernels: {cause[-200:]}")
    return done.stdout
