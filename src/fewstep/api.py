"""`fewstep.train`, `fewstep.compare` and `fewstep.adapt`: what the commands do, from Python."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from fewstep.analysis.comparison import Comparison, Floats
from fewstep.cli.progress import messages, progress_bars, watch_training
from fewstep.cli.tables import comparison_text
from fewstep.errors import FewstepError, keyword_settings
from fewstep.experiments import compare as comparing
from fewstep.experiments.adapt import adapt as adapt_quietly
from fewstep.experiments.config import FIELDS
from fewstep.experiments.procedure import procedure_for
from fewstep.experiments.resolve import configure
from fewstep.experiments.result import Result
from fewstep.experiments.resuming import earlier_config
from fewstep.training.checkpoints import finite_or_null


def train(
    recipe: str | os.PathLike[str] | None = None, *, out: str | os.PathLike[str], quiet: bool = False, **settings: Any
) -> Result:
    """Meta-train a model, test it on held-out tasks and write a report, as `fewstep train` does.

    Calling it again with the same `out` resumes the run, or returns the result of a finished one.

    Args:
        recipe: a recipe's name or a TOML file. Without one, the data chooses it.
        out: the run's folder.
        quiet: show no progress. Warnings still go to the logger "fewstep".
        **settings: the command's flags, with underscores: `shots=5`, `inner_lr=0.1`. Three also take objects. `data`
            may be a pandas data frame, or a Dataset of (image, label) or (vector, label) pairs. `method` may be your
            own `InnerRule`, as a class or an instance. `env` may be an environment's class.

    Examples:
        >>> result = fewstep.train("sinusoid", out="run", method="gap", iterations=1000)  # doctest: +SKIP
        >>> result.metric, result.mean, result.ci95  # doctest: +SKIP
    """
    folder = Path(out).expanduser()
    with _session(quiet) as console:
        config = configure(_recipe_name(recipe), _given(settings), earlier_config(folder))
        with watch_training(console, config, folder) as on_step:
            return procedure_for(config).train(config, folder, on_step)


@dataclass(frozen=True, repr=False)
class ComparisonResult:
    """What `compare` found. It prints as the command's tables. `mean`, `ci95` and `scores` are dicts by method.

    Attributes:
        folder: holds report.html, and a run named METHOD-seedN for each method and seed.
    """

    comparison: Comparison
    folder: Path

    @property
    def metric(self) -> str:
        return self.comparison.metric

    @property
    def mean(self) -> dict[str, float]:
        return {entry.method: entry.estimate.mean for entry in self.comparison.entries}

    @property
    def ci95(self) -> dict[str, float]:
        """Half the width of each 95% interval, which counts the variation between seeds and between tasks."""
        return {entry.method: entry.estimate.ci95 for entry in self.comparison.entries}

    @property
    def scores(self) -> dict[str, Floats]:
        """Each method's scores as an array (seeds, tasks). The tasks are the same for all."""
        return {entry.method: entry.scores for entry in self.comparison.entries}

    def record(self) -> dict[str, Any]:
        """What `--json` prints, which includes the paired "differences"."""
        return finite_or_null(self.comparison.record())

    def __repr__(self) -> str:
        return comparison_text(self.comparison)


def compare(
    recipe: str | os.PathLike[str] | None = None,
    *,
    methods: Sequence[Any],
    seeds: Sequence[int] = (0, 1, 2),
    out: str | os.PathLike[str],
    fine_tuner: str | None = None,
    quiet: bool = False,
    **settings: Any,
) -> ComparisonResult:
    """Train each method with each seed, and score them all on the same test tasks, as `fewstep compare` does.

    Args:
        recipe: as for `train`.
        methods: names, and your own rules as classes, instances or "FILE.py:CLASS". A rule gets GAP's defaults.
        seeds: one run is trained for each.
        out: the folder of the runs and the report. Runs that are finished there are not trained again.
        fine_tuner: "svm", "ridge", "prototypes" or "steps", to score every run's features under that head.
        quiet: as for `train`.
        **settings: as for `train`. Each applies to every method.

    Examples:
        >>> fewstep.compare("sinusoid", methods=["gap", MyRule], seeds=[0, 1], out="runs")  # doctest: +SKIP
    """
    for name in ("method", "seed"):
        if name in settings:
            raise FewstepError(f"A comparison takes a list as `{name}s`, and no `{name}`.")
    if not isinstance(methods, list | tuple) or not isinstance(seeds, list | tuple | range):
        raise FewstepError('`methods` and `seeds` are lists, such as methods=["maml", "gap"], seeds=[0, 1, 2].')
    if "episodes" in settings:
        settings["test_episodes"] = settings.pop("episodes")
    folder = Path(out).expanduser()
    with _session(quiet) as console:
        planned = comparing.plan(_recipe_name(recipe), _given(settings), methods, seeds, folder)
        watch = functools.partial(watch_training, console)
        return ComparisonResult(comparing.compare(planned, folder, fine_tuner, watch), folder)


@functools.wraps(adapt_quietly)
def adapt(*arguments: Any, **options: Any) -> Any:
    console = Console(stderr=True)
    with progress_bars(console, "adapting") if console.is_terminal or console.is_jupyter else contextlib.nullcontext():
        return adapt_quietly(*arguments, **options)


@contextlib.contextmanager
def _session(quiet: bool) -> Iterator[Console]:
    """Give a console for progress, word messages for Python, and leave the caller's random numbers as they were."""
    console = contextlib.nullcontext(Console(quiet=True)) if quiet else messages()
    with torch.random.fork_rng(devices=[]), keyword_settings([*FIELDS, "out"]), console as shown:
        yield shown


def _recipe_name(recipe: object) -> str | None:
    if recipe is not None and not isinstance(recipe, str | os.PathLike):
        raise FewstepError("The first argument is a recipe's name or file. Give your data as `data`.")
    return None if recipe is None else str(recipe)


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without those that are None, which keep their defaults."""
    given = {name: value for name, value in settings.items() if value is not None}
    return {name: str(value) if isinstance(value, torch.device) else value for name, value in given.items()}
