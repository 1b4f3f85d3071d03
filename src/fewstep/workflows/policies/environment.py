"""From a configuration to its tasks. A user's code runs only when the caller names it, never because a file does."""

import functools
import importlib
import importlib.util
import logging
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fewstep.errors import FewstepError, did_you_mean, missing_extra
from fewstep.rl.tasks import Tasks
from fewstep.workflows.config import Config
from fewstep.workflows.runs import Run

log = logging.getLogger("fewstep")

OwnEnvironment = str | Callable[[], Any] | None


def tasks_of(config: Config, own: OwnEnvironment) -> Tasks:
    """`own` is the environment that the user gave with this command."""
    shared: dict[str, Any] = {name: getattr(config, name) for name in ("rollouts", "discount", "gae_lambda")}
    shared["horizon"] = config.horizon or None
    if config.dataset == "environment":
        if not own:
            raise FewstepError("Name your environment with --env FILE.py:NAME or --env MODULE:NAME.")
        return Tasks(own if callable(own) else _maker(own), **shared)
    if own:
        raise FewstepError(f"These tasks are {config.dataset}, which is built in. Leave out --env.")
    option = "reward" if config.dataset == "navigation" else "frame_skip"
    return Tasks(config.dataset, **shared, **{option: getattr(config, option)})


def tasks_of_run(run: Run, own: OwnEnvironment) -> Tasks:
    if run.config.dataset == "environment" and not own:
        raise FewstepError(
            f"{run.folder} was trained with --env {run.config.env}. Opening a run runs no code, so give --env again."
        )
    if isinstance(own, str) and run.config.env and own.rpartition(":")[2] != run.config.task_name:
        log.warning("%s was trained on %s, and this is another environment.", run.folder, run.config.task_name)
    return tasks_of(run.config, own)


def _maker(text: str) -> Callable[[], Any]:
    with missing_extra("rl", "An environment of your own"):
        import gymnasium

    source, _, name = text.rpartition(":")
    if name.lower().endswith(".py") or not name:
        raise FewstepError(f"Add the name of the environment's class or function: --env {text.rstrip(':')}:NAME")
    module = _imported(source) if source else None
    if callable(found := getattr(module, name, None)):
        return found
    if name in gymnasium.registry:
        return functools.partial(gymnasium.make, name)
    if module is None:
        raise FewstepError(f"Gymnasium has no {name!r}. Say where it is: --env FILE.py:NAME or --env MODULE:NAME.")
    raise FewstepError(f"{source} has no class, function or Gymnasium id {name!r}.{did_you_mean(name, dir(module))}")


def _imported(source: str) -> ModuleType:
    """A file can import its neighbours, as a script can. A module may be in the working folder."""
    is_file = source.lower().endswith(".py")
    if is_file and not Path(source).expanduser().is_file():
        raise FewstepError(f"There is no file {source}. Check the path in --env.")
    path = Path(source).expanduser().absolute()
    if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return _module_in(path) if is_file else importlib.import_module(source)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" (line {lines[-1]})" if lines else ""
        raise FewstepError(f"Importing {source} failed: {type(error).__name__}: {error}{place}.") from error


@functools.cache
def _module_in(path: Path) -> ModuleType:
    name = f"fewstep_environment_{path.stem}"  # its own name may be that of an installed module
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None and specification.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
