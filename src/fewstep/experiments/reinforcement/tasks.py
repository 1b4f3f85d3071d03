"""The tasks of a policy's run. A user's environment is made only when the caller names it."""

import functools
from collections.abc import Callable
from typing import Any

from fewstep.errors import FewstepError, advice, did_you_mean, missing_extra, option
from fewstep.experiments.config import Config
from fewstep.experiments.run import Run
from fewstep.experiments.user_code import import_source
from fewstep.inputs.environments import Environments
from fewstep.rl.tasks import Tasks
from fewstep.training import checkpoints

OwnEnvironment = str | Callable[[], Any] | None


def tasks_of(config: Config, own: OwnEnvironment) -> Tasks:
    """The configuration's tasks. `own` is the environment that the user gave with this command."""
    inputs = config.inputs
    assert isinstance(inputs, Environments)
    shared: dict[str, Any] = {name: getattr(inputs, name) for name in ("rollouts", "discount", "gae_lambda")}
    shared["horizon"] = inputs.horizon or None
    if inputs.own_setting == "env":
        if not own:
            raise FewstepError(f"Name your environment with {_given('FILE.py:NAME')} or {_given('MODULE:NAME')}.")
        return Tasks(own if callable(own) else _maker(own), **shared)
    if own:
        raise FewstepError(f"These tasks are {inputs.dataset}, which is built in. Leave out {option('env')}.")
    return Tasks(inputs.dataset, **shared, **{inputs.own_setting: config[inputs.own_setting]})


def given_environment(config: Config) -> OwnEnvironment:
    """The environment that the caller named for a run that is to be trained."""
    return config.objects.get("env", config["env"])


def tasks_of_run(run: Run, own: OwnEnvironment) -> Tasks:
    if run.config["env"] and not own:
        raise FewstepError(
            f"{run.folder} was trained with {_given(run.config['env'])}. Opening a run runs no code, so give that "
            "again."
        )
    tasks = tasks_of(run.config, own)
    if own and (difference := difference_from(run, own, tasks)):
        tasks.close()
        raise FewstepError(
            f"{run.folder} was trained on {run.config.inputs.title}, and this is another environment: {difference}. "
            f"Give the same {option('env')}. To try the policy on another, give fewstep.load_learner(RUN) to "
            "fewstep.rl.evaluate or fewstep.rl.adapt."
        )
    return tasks


def difference_from(run: Run, own: str | Callable[[], Any], tasks: Tasks) -> str | None:
    """How an environment differs from the run's, by name or episodes. A callable's name counts only if those cannot."""
    latest = run.folder / checkpoints.LATEST
    recorded = checkpoints.load(latest).state.get("environment") if latest.exists() else None
    compared = recorded is not None and tasks.simulator.signature is not None
    name = own.rpartition(":")[2] if isinstance(own, str) else getattr(own, "__name__", "not known")
    if name != run.config.inputs.title and (isinstance(own, str) or not compared):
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
    module = import_source(source, "env") if source else None
    if callable(found := getattr(module, name, None)):
        return found
    if name in gymnasium.registry:
        return functools.partial(gymnasium.make, name)
    if module is None:
        raise FewstepError(
            f"Gymnasium has no {name!r}. Say where it is: {_given('FILE.py:NAME')} or {_given('MODULE:NAME')}."
        )
    raise FewstepError(f"{source} has no class, function or Gymnasium id {name!r}.{did_you_mean(name, dir(module))}")
