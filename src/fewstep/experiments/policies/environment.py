"""From a configuration to its tasks. A user's code runs only when the caller names it, never because a file does."""

import functools
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fewstep.errors import FewstepError, advice, did_you_mean, missing_extra, option
from fewstep.experiments.config import Config
from fewstep.experiments.runs import Run
from fewstep.rl.tasks import Tasks
from fewstep.training import checkpoints

OwnEnvironment = str | Callable[[], Any] | None


def tasks_of(config: Config, own: OwnEnvironment) -> Tasks:
    """`own` is the environment that the user gave with this command."""
    shared: dict[str, Any] = {name: getattr(config, name) for name in ("rollouts", "discount", "gae_lambda")}
    shared["horizon"] = config.horizon or None
    if config.dataset == "environment":
        if not own:
            raise FewstepError(f"Name your environment with {_given('FILE.py:NAME')} or {_given('MODULE:NAME')}.")
        return Tasks(own if callable(own) else _maker(own), **shared)
    if own:
        raise FewstepError(f"These tasks are {config.dataset}, which is built in. Leave out {option('env')}.")
    setting = "reward" if config.dataset == "navigation" else "frame_skip"
    return Tasks(config.dataset, **shared, **{setting: getattr(config, setting)})


def tasks_of_run(run: Run, own: OwnEnvironment) -> Tasks:
    if run.config.dataset == "environment" and not own:
        raise FewstepError(
            f"{run.folder} was trained with {_given(run.config.env)}. Opening a run runs no code, so give that again."
        )
    tasks = tasks_of(run.config, own)
    if own and (difference := difference_from(run, own, tasks)):
        tasks.close()
        raise FewstepError(
            f"{run.folder} was trained on {run.config.task_name}, and this is another environment: {difference}. "
            f"Give the same {option('env')}. To try the policy on another, give fewstep.load_learner(RUN) to "
            "fewstep.rl.evaluate or fewstep.rl.adapt."
        )
    return tasks


def difference_from(run: Run, own: str | Callable[[], Any], tasks: Tasks) -> str | None:
    """An environment is known by its name and its episodes. A Python callable's name counts if those cannot tell."""
    latest = run.folder / checkpoints.LATEST
    recorded = checkpoints.load(latest).state.get("environment") if latest.exists() else None
    compared = recorded is not None and tasks.simulator.signature is not None
    name = own.rpartition(":")[2] if isinstance(own, str) else getattr(own, "__name__", "not known")
    if name != run.config.task_name and (isinstance(own, str) or not compared):
        return f"its name is {name}"
    return "it gives other episodes for the same seeds and actions" if tasks.differs_from(recorded) else None


def _given(text: str) -> str:
    return advice(f"--env {text}", f"env={text!r}")


def _maker(text: str) -> Callable[[], Any]:
    with missing_extra("rl", "An environment of your own"):
        import gymnasium

    source, _, name = text.rpartition(":")
    if name.lower().endswith(".py") or not name:
        raise FewstepError(f"Add the name of the environment's class or function: {_given(text.rstrip(':') + ':NAME')}")
    module = _imported(source) if source else None
    if callable(found := getattr(module, name, None)):
        return found
    if name in gymnasium.registry:
        return functools.partial(gymnasium.make, name)
    if module is None:
        raise FewstepError(
            f"Gymnasium has no {name!r}. Say where it is: {_given('FILE.py:NAME')} or {_given('MODULE:NAME')}."
        )
    raise FewstepError(f"{source} has no class, function or Gymnasium id {name!r}.{did_you_mean(name, dir(module))}")


def _imported(source: str) -> ModuleType:
    """A file can import its neighbours, as a script can. A module may be in the working folder."""
    is_file = source.lower().endswith(".py")
    if is_file and not Path(source).expanduser().is_file():
        raise FewstepError(f"There is no file {source}. Check the path in {option('env')}.")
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
