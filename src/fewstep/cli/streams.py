"""Standard streams that may be closed, full, or pipes that nobody reads."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from fewstep.errors import WriteError


class _Guarded:
    """Stands for a stream. Once that fails, what it still holds and all that follows go nowhere."""

    def __init__(self, stream: TextIO, on_failure: Callable[[OSError], None]) -> None:
        self._stream, self._on_failure = stream, on_failure

    def write(self, text: str) -> int:
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            self._on_failure(error)


def forgiving_stderr() -> Any:
    """Progress is not worth a run, so a command goes on when its messages cannot be written."""
    return sys.stderr and _Guarded(sys.stderr, lambda error: None)


@contextlib.contextmanager
def checked_stdout() -> Iterator[None]:
    """Flush on leaving, while a failure can still be reported. Python's own flush at exit prints a traceback."""
    if sys.stdout is None:  # closed, and `print` ignores it
        yield
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may be in any script, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    results: Any = _Guarded(sys.stdout, _results_lost)
    with contextlib.redirect_stdout(results):
        try:
            yield
        finally:
            results.flush()


def _results_lost(error: OSError) -> None:
    if isinstance(error, BrokenPipeError):
        raise error
    raise WriteError(
        f"Could not write the results to stdout: {error.strerror or error}. What it received is incomplete. "
        "Free some space, or send stdout elsewhere."
    ) from error
