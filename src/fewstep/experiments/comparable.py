"""Checking that the runs of a comparison differ only in their method and their seed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fewstep.errors import FewstepError
from fewstep.experiments.config import Config
from fewstep.experiments.runs import SPLIT, Run, stretches

_REMEDY = "Choose another --out, to train them all alike."


def check_same_training(planned: Mapping[Path, Config], begun: Mapping[Config, Run]) -> None:
    """A run that is resumed with a longer schedule or another precision is not the run that a new start would give."""
    changes = {
        folder: begun[config].superseded_by(config) if config in begun else () for folder, config in planned.items()
    }
    for setting in ("iterations", "precision"):
        folders = [folder for folder, config in planned.items() if setting == "precision" or stretches(config)]
        by_history = {tuple(each for each in changes[name] if each.setting == setting): name for name in folders}
        if len(by_history) > 1:
            history = max(by_history, key=len)
            other = next(folder for key, folder in by_history.items() if key != history)
            raise FewstepError(
                f"{by_history[history]} and {other} would not be trained alike, since the first began with "
                f"--{setting} {history[0].value} and made {history[0].until:,} iterations that way. "
                f"Give the --{setting} that they began with, or another --out to train them all again."
            )


def check_same_inputs(runs: Sequence[Run]) -> None:
    """Each run matches the command, but the files that the command names may have changed between the runs."""
    expected = _inputs(runs[0]) if runs else {}
    for run in runs[1:]:
        for what, value in _inputs(run).items():
            if value != expected[what]:
                raise FewstepError(f"{runs[0].folder} and {run.folder} differ in {what}. {_REMEDY}")
    if len(origins := {run.origin: run.folder for run in runs if run.origin}) > 1:
        first, second, *_ = origins.values()
        raise FewstepError(f"{first} and {second} started from different weights. {_REMEDY}")


def _inputs(run: Run) -> dict[str, object]:
    layout = run.layout()
    return {
        "their data or its split": run.split() if (run.folder / SPLIT).exists() else None,
        "how they read the table": layout.schema,
        "how they resize images": layout.resize,
        "their environment": layout.spaces,
    }
