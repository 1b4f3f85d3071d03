"""Telling a run's folder from a pretrained backbone's folder or hub name."""

import os
from pathlib import Path

from fewstep.errors import FewstepError, did_you_mean
from fewstep.experiments.runs import CONFIG, Run, open_run
from fewstep.models.hub import is_hub_name


def run_at(source: str | os.PathLike[str]) -> Run | None:
    """The run, or None for a backbone. A path that does not exist is refused here, before the hub is asked."""
    path = Path(source)
    if path.is_dir():
        return None if _is_published(path) else open_run(path)
    if path.exists() or not is_hub_name(os.fspath(source)):
        raise FewstepError(
            f"{path} is not a folder. Give a run made by `fewstep train`, or a pretrained backbone's folder or hub "
            "name, such as facebook/dinov2-small."
        )
    # runs/omniglot has the form of a hub name. It is a path if runs/ exists, unless that folder keeps published models.
    neighbours = [file.parent for file in path.parent.glob(f"*/{CONFIG}")]
    runs = [folder.name for folder in neighbours if not _is_published(folder)]
    if "@" in os.fspath(source) or not path.parent.is_dir() or (neighbours and not runs):
        return None
    remedy = f"Give a run made by `fewstep train`, or for a published model of that name {path.as_posix()}@main."
    if runs:
        remedy = did_you_mean(path.name, runs).strip() or f"It has {len(runs):,} run(s), such as {min(runs)!r}."
    raise FewstepError(f"The folder {path.parent} has no run {path.name!r}. {remedy}")


def _is_published(folder: Path) -> bool:
    """A run has a config.json too."""
    return (folder / CONFIG).is_file() and b'"format_version"' not in (folder / CONFIG).read_bytes()
