"""Recording which of the user's functions a trace ran, and so which names it may have read.

Dynamo's guards do not fit here: it cannot follow a step that differentiates twice, so it never sees these functions.
"""

import contextlib
import dis
import functools
import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fewstep.engine.errors import UntraceableError

# These read only their arguments and the attributes that their classes mention. All other code is the user's.
_LIBRARIES = sys.stdlib_module_names | {"fewstep", "torch", "torchgen", "functorch", "numpy"}
_LIBRARIES |= {"sympy", "mpmath", "optree", "opt_einsum", "typing_extensions"}  # PyTorch calls them while tracing
# What these call is no part of the step. The last builds the kernels.
_IGNORED_CALLERS = ("importlib.", "_frozen_importlib.", "logging.", "warnings.", "fewstep.engine.native.library.")

HEAP_TYPE = 1 << 9  # the flag of a class that was not compiled into Python or an extension

_BY_COMPUTED_NAME = frozenset({"getattr", "hasattr", "setattr", "vars", "dir", "__dict__", "attrgetter"})
_BY_COMPUTED_NAME |= {"asdict", "astuple", "replace", "copy", "deepcopy"}
_OUTSIDE_BUILTINS = frozenset({"open", "input", "eval", "exec", "globals", "__import__"})
_OUTSIDE_NAMES = frozenset({"read_text", "read_bytes", "loadtxt"})
_OUTSIDE_NAMES |= {"default_rng", "RandomState", "Random", "SystemRandom", "manual_seed", "set_rng_state", "fork_rng"}


@dataclass(frozen=True)
class UserFunction:
    """The globals, imports and attributes that one of the user's functions mentions."""

    namespace: dict[str, Any]
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    attributes: frozenset[str]

    @property
    def computes_names(self) -> bool:
        return not _BY_COMPUTED_NAME.isdisjoint(self.attributes)


# By code and namespace, because equal code in two files compares equal.
UserFunctions = dict[tuple[CodeType, int], UserFunction]


def is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_library_class(kind: type) -> bool:
    """Whether a library defines this class. One defined by `exec` only claims to be built in."""
    return is_library(kind.__module__) and not (kind.__module__ == "builtins" and kind.__flags__ & HEAP_TYPE)


@contextlib.contextmanager
def recording_calls(functions: UserFunctions, before_running: Callable[[UserFunction], object]) -> Iterator[None]:
    """Add the user's functions to `functions` as they are first called."""
    libraries: dict[int, dict[str, Any]] = {}
    failures: list[Exception] = []
    callers = {id(frame) for frame, _ in traceback.walk_stack(sys._getframe(2))}  # noqa: SLF001

    def called(frame: FrameType, event: str, argument: object) -> None:
        if id(namespace := frame.f_globals) in libraries:
            return
        if is_library(namespace.get("__name__")):
            libraries[id(namespace)] = namespace
        elif (key := (frame.f_code, id(namespace))) not in functions and not _is_ignored(frame, callers):
            try:
                function = _describe(frame.f_code, namespace)
                before_running(function)
            except Exception as error:
                failures.append(error)  # Python stops calling this, and the user's code may catch the error
                raise
            functions[key] = function

    debugger, collecting = sys.gettrace(), gc.isenabled()
    gc.disable()  # a finaliser would pass for a part of the step
    try:
        with torch.autograd.set_multithreading_enabled(False):  # a backward pass on a card has a thread of its own
            sys.settrace(called)
            yield
    finally:
        sys.settrace(debugger)
        if collecting:
            gc.enable()
    if failures:
        raise failures[0]


def _is_ignored(frame: FrameType | None, callers: set[int]) -> bool:
    while frame is not None and id(frame) not in callers:
        if f"{frame.f_globals.get('__name__')}.".startswith(_IGNORED_CALLERS):
            return True
        frame = frame.f_back
    return False


def _describe(code: CodeType, namespace: dict[str, Any]) -> UserFunction:
    instructions = list(dis.get_instructions(code))
    names = [each.argval for each in instructions if each.opname.endswith("_GLOBAL")]
    outside = _OUTSIDE_BUILTINS.intersection(names).difference(namespace) | _OUTSIDE_NAMES.intersection(code.co_names)
    if outside:
        raise UntraceableError(f"{code.co_qualname} calls {min(outside)}, which a compiled step would not repeat")
    if "id" in names or "Parameter" in code.co_names:
        raise UntraceableError(
            f"{code.co_qualname} may tell parameters by their id or their type, which a trace changes"
        )
    imports = [each.argval for each in instructions if each.opname == "IMPORT_NAME"]
    imports += [f"{namespace.get('__package__')}.{name}".rstrip(".") for name in imports]  # if it is relative
    imports += ["os"] if "getenv" in code.co_names else []
    texts = [value for value in tree_leaves(code.co_consts) if isinstance(value, str)]
    attributes = {*code.co_names, *texts, code.co_name, *(["environ"] if "getenv" in code.co_names else [])}
    return UserFunction(namespace, tuple(dict.fromkeys(names)), tuple(imports), frozenset(attributes))


@functools.lru_cache(4096)
def mentioned_by_libraries(kind: type) -> frozenset[str]:
    """The attributes that a class's library ancestors may read."""
    names: set[str] = set()
    for ancestor in kind.__mro__:
        if ancestor is torch.nn.Module:
            hooks = (f"_{when}_{what}" for when in ("forward", "backward") for what in ("hooks", "pre_hooks"))
            names |= {"forward", "training", "_parameters", "_buffers", "_modules", *hooks}
        elif is_library_class(ancestor):
            for name, member in vars(ancestor).items():
                method = member.fget if isinstance(member, property) else member
                if inspect.isfunction(method):
                    names |= {name, *_names(getattr(inspect.unwrap(method), "__code__", method.__code__))}
    # A recurrent layer keeps a list of whatever weights it last ran with.
    return frozenset(names - {"_flat_weights", "_flat_weight_refs", "__dict__", "__class__"})


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
