"""Reporting how far long work has come. The library counts, and whoever listens draws."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Advance = Callable[[float], None]  # takes the amount of work that was just done
Listener = Callable[[str, float | None], contextlib.AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("progress", default=None)


def progress(what: str, total: float | None) -> contextlib.AbstractContextManager[Advance]:
    """Announce work, such as "tuning", and its amount if that is known."""
    listener = _listener.get()
    return contextlib.nullcontext(lambda amount: None) if listener is None else listener(what, total)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
