"""The command under torchrun, where one process speaks for all."""

import contextlib
import io
import warnings
from collections.abc import Iterator

from rich.console import Console

from fewstep.training.distributed.process_group import SINGLE_PROCESS, LostProcessError, ProcessGroup
from fewstep.training.distributed.startup import join, under_torchrun


def current_process_group() -> ProcessGroup:
    return join() if under_torchrun() else SINGLE_PROCESS


@contextlib.contextmanager
def cooperating(console: Console) -> Iterator[ProcessGroup]:
    """Silence all processes but the first, and keep them until it has spoken: torchrun ends all when one fails."""
    processes = current_process_group()
    with contextlib.ExitStack() as silence:
        if not processes.is_main:
            console.quiet = True
            silence.enter_context(contextlib.redirect_stdout(io.StringIO()))
            silence.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            yield processes
        finally:
            if processes.in_step:
                with contextlib.suppress(LostProcessError):
                    processes.any(False)
