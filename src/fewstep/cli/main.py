"""The `fewstep` command's entry point. It imports nothing slow until Ctrl-C is taken care of."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

INTERRUPTED, BROKEN_PIPE = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 for a mistake, 130 for Ctrl-C, 141 for a broken pipe."""
    interrupted = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    try:
        # An exception that is raised inside torch's import can abort the process, and there is nothing yet to save.
        with _on_ctrl_c(_exit_at_once):
            if status := _refusal(arguments):
                return status
            from fewstep.cli.commands import run
        with _on_ctrl_c(interrupt):
            return run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        if interrupted:  # libraries that are imported late turn a KeyboardInterrupt into errors of their own
            return INTERRUPTED
        raise
    finally:
        if arguments is None and _handles_ctrl_c():  # the process is ending, and torch is slow to unload
            signal.signal(signal.SIGINT, _exit_at_once)


def _refusal(arguments: Sequence[str] | None) -> int:
    """Give help, or refuse bad arguments, before torch takes seconds to load. Returns the exit status of a refusal."""
    from fewstep.cli.arguments import parse
    from fewstep.cli.streams import checked_stdout, forgiving_stderr
    from fewstep.errors import FewstepError

    if "TORCHELASTIC_RUN_ID" in os.environ:  # under torchrun, the processes first agree on which of them speaks
        return 0
    try:
        with checked_stdout():
            parse(arguments)
    except BrokenPipeError:
        return BROKEN_PIPE
    except FewstepError as error:
        if (stderr := forgiving_stderr()) is not None:
            print(f"Error: {error}", file=stderr, flush=True)
        return 1
    return 0


def _exit_at_once(number: int, frame: FrameType | None) -> None:
    os._exit(INTERRUPTED)


def _handles_ctrl_c() -> bool:
    """Not in a background job, which ignores it, nor in a program that has a handler of its own."""
    default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return default and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _on_ctrl_c(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if _handles_ctrl_c():
            restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler))
        yield
