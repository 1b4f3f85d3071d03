"""Noticing that the Python state which a trace took for constant has changed."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Generic, TypeVar

from torch import Tensor, nn

from fewstep.engine.errors import CannotCompileError, UntraceableError
from fewstep.engine.snapshot import Snapshot
from fewstep.engine.user_functions import UserFunctions, recording_calls
from fewstep.learners.functional import tensors_of

T = TypeVar("T")

PATIENCE = 4  # the nth change is traced once it has held for PATIENCE**n steps

_functions: ContextVar[UserFunctions | None] = ContextVar("functions", default=None)


class Guard(Generic[T]):
    """Caches traces by the Python state in which they were made.

    Attributes:
        traced: what was kept for the state that `check` last found.
        tensors: the learner's parameters and buffers.
    """

    def __init__(self, learner: nn.Module) -> None:
        self.traced: dict[Hashable, T] = {}
        self._age = 0  # how many steps have found this state
        self._states = 0  # how many states have been traced
        self.tensors: list[Tensor] = []
        self._learner = learner
        self._functions: UserFunctions = {}
        self._snapshot: Snapshot | None = None
        self._description: Hashable = None
        self._earlier: dict[Hashable, dict[Hashable, T]] = {}

    def check(self, new_step: bool = True) -> bool:
        """Find the present state. Returns whether nothing at all has been touched since the last check."""
        untouched = self._snapshot is not None and self._snapshot.holds()
        if not untouched:
            before = self._description
            with contextlib.suppress(UntraceableError):  # a trace will say why
                self._describe()
            if self._description != before:
                if self.traced:
                    self._earlier[before] = self.traced
                self.traced, self._age = self._earlier.pop(self._description, {}), 0
        self._age += new_step
        return untouched

    def is_settled(self) -> bool:
        """Whether this state has lasted long enough to be traced. A value that keeps changing is never compiled."""
        return bool(self.traced) or not self._states or self._age > PATIENCE**self._states

    def keep(self, key: Hashable, value: T) -> None:
        """Cache a trace for the present state."""
        self._states += not self.traced
        self.traced[key] = value

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """From here on, also watch what the traces that are made inside have read."""
        token = _functions.set(self._functions)
        try:
            yield
        finally:
            _functions.reset(token)
            try:
                self._describe()
            except UntraceableError as error:
                self.traced.clear()
                raise CannotCompileError(f"the model cannot be traced: {error}") from error

    def _describe(self) -> None:
        self._snapshot, self.tensors = None, list(tensors_of(self._learner).values())
        try:
            self._snapshot = Snapshot(self._learner, self._functions.values())
        except UntraceableError as error:
            self._description = str(error)
            raise
        self._description = tuple(self._snapshot.description)


@contextlib.contextmanager
def without_side_effects(learner: nn.Module) -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Refuse a trace that changes Python state, which a compiled program would not repeat, and undo the change.

    It gives a context to put around the pass itself, which records the user's functions as they run.
    """
    functions = {} if (given := _functions.get()) is None else given
    snapshot = Snapshot(learner, functions.values(), caches=False)
    try:
        yield functools.partial(recording_calls, functions, snapshot.extend)
        if not snapshot.holds():
            raise UntraceableError("a pass changes Python values, such as the model's own attributes")
    finally:
        snapshot.restore()


@contextlib.contextmanager
def undoing(*functions: object) -> Iterator[None]:
    """Restore any Python state that these functions change inside the context.

    Raises:
        UntraceableError: that could not be done. It is raised before the harm.
    """
    snapshot = Snapshot(list(functions), (), caches=False)
    try:
        with recording_calls({}, snapshot.extend):
            yield
    finally:
        snapshot.restore()
