"""What goes to stderr while a command works."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from fewstep.cli.streams import forgiving_stderr
from fewstep.errors import advice
from fewstep.experiments.config import Config
from fewstep.experiments.resuming import OnStep
from fewstep.progress import Advance, listening, progress
from fewstep.training.evaluation import Score

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 30.0  # between lines, where stderr is a file and has no bar
_FIRST_LINE_SECONDS = 5.0

T = TypeVar("T")


class _Messages(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(record.getMessage(), style="yellow" if record.levelno > logging.INFO else None)


@contextlib.contextmanager
def messages() -> Iterator[Console]:
    """A console on stderr, which also shows the library's messages. Text is printed as it is, with no markup."""
    console = Console(file=forgiving_stderr(), stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    log, handler = logging.getLogger("fewstep"), _Messages(console)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield console
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextlib.contextmanager
def progress_bars(console: Console, doing: str) -> Iterator[None]:
    """Show what the library reports of its work, with the time left. Where stderr is a file, slow work gets lines."""
    columns = SpinnerColumn(), BarColumn(24), TextColumn("{task.description}", markup=False)
    draws = console.is_terminal or console.is_jupyter
    options = {"transient": True, "redirect_stdout": False, "disable": not draws}
    with Progress(*columns, console=console, refresh_per_second=4, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(doing, total=None)

        @contextlib.contextmanager
        def listen(what: str, total: float | None) -> Iterator[Advance]:
            done, started = 0.0, time.monotonic()
            next_line = started + _FIRST_LINE_SECONDS

            def advance(amount: float) -> None:
                nonlocal done, next_line
                done, now = done + amount, time.monotonic()
                status = f"{what}: {done:,.0f} done"
                if total:
                    left = datetime.timedelta(seconds=round((now - started) * max(0, total / done - 1)))
                    status = f"{what}: {done / total:.0%}, about {left} left"
                bar.update(task, total=total and total * 1.001, completed=done, description=status)
                if not draws and now > next_line:
                    console.print(status)
                    next_line = now + _LINE_SECONDS

            yield advance
            bar.update(task, description=doing)

        with listening(listen):
            yield


@contextlib.contextmanager
def counted(console: Console, items: Iterable[T], doing: str) -> Iterator[Iterable[T]]:
    """Count items as they are taken, unless they go to the terminal themselves."""

    def counting() -> Iterator[T]:
        with progress(doing, None) as advance:
            for item in items:
                advance(1)
                yield item

    with contextlib.nullcontext() if sys.stdout.isatty() else progress_bars(console, doing):
        yield counting()


@contextlib.contextmanager
def watch_training(console: Console, config: Config, folder: Path) -> Iterator[OnStep]:
    """Say what is being trained, and give the callback that shows its progress."""
    inputs, total = config.inputs, config.training.iterations
    console.print(f"Training {config.method.name} on {inputs.title} for {total:,} iterations, in {folder}")
    try:
        with _progress_bar(console, total, "return" if inputs.reinforcement else "loss") as on_step:
            yield on_step
    except KeyboardInterrupt:
        console.print(f"Stopped. The same {advice('command', 'call')} resumes from the latest checkpoint.")
        raise


@contextlib.contextmanager
def _progress_bar(console: Console, total: int, objective: str) -> Iterator[OnStep]:
    """Give the callback that draws the bar. The time left goes by the pace since the first step, which compiles."""
    columns = SpinnerColumn(), BarColumn(24), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("preparing", total=None)
        first: tuple[int, float] | None = None
        values: list[float] = []
        shown = time.monotonic()

        def on_step(iteration: int, value: float, score: Score | None) -> None:
            nonlocal first, shown
            now = time.monotonic()
            if first is None and iteration > 1:
                console.print(f"Resuming after iteration {iteration - 1:,}.")
            first = first or (iteration, now)
            values.append(value)
            if score is None and now - shown < (_REDRAW_SECONDS if console.is_terminal else _LINE_SECONDS):
                return
            status = f"iteration {iteration:,}/{total:,}  training {objective} {sum(values) / len(values):.4f}"
            if iteration > first[0]:
                left = (now - first[1]) / (iteration - first[0]) * (total - iteration)
                status += f"  {datetime.timedelta(seconds=round(left))} left"
            if score is not None or not console.is_terminal:
                console.print(status if score is None else f"{status}  validation {score}")
            if iteration < total:
                bar.update(task, total=total, completed=iteration, description=status)
            else:
                bar.update(task, total=total + 1, completed=total, description="testing and drawing the report")
            values.clear()
            shown = now

        yield on_step
