"""The command under torchrun, where one process speaks for all."""

import contextlib
import io
import warnings
from collections.abc import Iterator

from rich.console import Console

from fewstep.training.distributed.joining import join, under_torchrun
from fewstep.training.distributed.team import ALONE, LostProcessError, Team


def current_team() -> Team:
    return join() if under_torchrun() else ALONE


@contextlib.contextmanager
def cooperating(console: Console) -> Iterator[Team]:
    """Silence all processes but the first, and keep them until it has spoken: torchrun ends all when one fails."""
    team = current_team()
    with contextlib.ExitStack() as silence:
        if not team.leads:
            console.quiet = True
            silence.enter_context(contextlib.redirect_stdout(io.StringIO()))
            silence.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            yield team
        finally:
            if team.in_step:
                with contextlib.suppress(LostProcessError):
                    team.anyone(False)
