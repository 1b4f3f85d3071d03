"""`fewstep train`, for a policy."""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path

from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import DivergenceError, FewstepError
from fewstep.experiments.agreeing import check_same_job
from fewstep.experiments.assembly import build_learner
from fewstep.experiments.config import Config
from fewstep.experiments.datasets import Data, Layout
from fewstep.experiments.in_progress import OnStep, RunInProgress
from fewstep.experiments.policies.environment import difference_from, tasks_of
from fewstep.experiments.policies.reporting import write_report
from fewstep.experiments.policies.testing import PolicyResult, agent_of, policy_result
from fewstep.experiments.runs import REPORT, check_target, iterations_made
from fewstep.files import sole_writer
from fewstep.learners.maml import MAML
from fewstep.rl.evaluation import returns
from fewstep.rl.simulator import SimulationError
from fewstep.rl.tasks import Tasks
from fewstep.rl.trainer import Trainer
from fewstep.training.distributed.team import ALONE, Team

SHOWN_STEPS = 3  # the final test goes at least this far

_TRPO = ("max_kl", "cg_steps", "damping", "backtracks", "backtrack_factor", "curvature_tasks", "seed", "engine")


def train_policy(
    config: Config,
    folder: Path,
    on_step: OnStep,
    team: Team = ALONE,
    on_estimate: Callable[[float], object] | None = None,
) -> PolicyResult:
    """As `train` does for the other tasks."""
    keep_freed_memory()
    with tasks_of(config, config.env) as tasks:
        data = Data(config, None, spaces=tasks.simulator.spaces)
        team.from_leader(lambda: _check_resumable(folder, data, tasks))
        check_same_job(team, data)
        trainer = build_policy_trainer(config, tasks, distributed=team.size > 1)
        if on_estimate is not None and (done := team.from_leader(lambda: iterations_made(folder))) < config.iterations:
            team.from_leader(lambda: on_estimate(_seconds(config, tasks, done) / min(team.size, config.batch_size)))
        with sole_writer(folder) if team.leads else contextlib.nullcontext():
            progress = RunInProgress(folder, data, team, lambda: trainer.engine, on_step)
            try:
                trainer.fit(
                    config.iterations,
                    validate_every=config.validate_every,
                    validation_episodes=config.validation_episodes,
                    validation_steps=config.test_steps,
                    out=folder,
                    callback=progress.after_step if team.leads else None,
                )
                return _conclude(progress, trainer, tasks, team)
            except (DivergenceError, SimulationError) as error:
                if not team.leads:
                    raise
                tasks.close()  # they may hold every file handle that there is
                raise type(error)(f"{error} {progress.kept()}") from error


def build_policy_trainer(config: Config, tasks: Tasks, distributed: bool = False) -> Trainer:
    learner = build_learner(config, Layout(spaces=tasks.simulator.spaces))
    assert isinstance(learner, MAML)
    return Trainer(
        learner,
        tasks,
        config.batch_size,
        preconditioner_lr=config.preconditioner_lr if config.preconditioner_optimizer == "adam" else None,
        distributed=distributed,
        **{name: getattr(config, name) for name in _TRPO},
    )


def policy_seconds(config: Config) -> float:
    keep_freed_memory()
    with tasks_of(config, config.env) as tasks:
        return _seconds(config, tasks, 0)


def _seconds(config: Config, tasks: Tasks, done: int) -> float:
    """For the iterations after `done`, with their validations and the test, by a trainer that is then thrown away."""
    trainer, left = build_policy_trainer(config, tasks), config.iterations - done
    trainer.step()  # makes the environments, and maps memory
    clock = [time.perf_counter()]
    trainer.step()
    clock.append(time.perf_counter())
    returns(trainer.agent, "val", config.batch_size, 1, ALONE)
    stage = (time.perf_counter() - clock[1]) / 2 / config.batch_size
    validated = math.ceil(left / config.validate_every) * config.validation_episodes * (config.test_steps + 1)
    return left * (clock[1] - clock[0]) + stage * (validated + config.test_episodes * (last_step(config) + 1))


def last_step(config: Config) -> int:
    return max(config.test_steps, SHOWN_STEPS)


def _check_resumable(folder: Path, data: Data, tasks: Tasks) -> None:
    """The environment's file may move, so it is known by its name, its spaces and its episodes."""
    if (run := check_target(folder, data.config)) is None:
        return
    old, new = run.config.task_name, data.config.task_name
    if (old, spaces := run.layout().spaces) != (new, data.spaces):
        raise FewstepError(
            f"{folder} was trained on {old}, with {spaces}. This is {new}, with {data.spaces}. "
            "Give the same --env, or choose another --out."
        )
    if data.config.env and (difference := difference_from(run, data.config.env, tasks)):
        raise FewstepError(
            f"{folder} was trained on {old}, and this is another environment: {difference}. "
            "Give the same --env, or choose another --out."
        )


def _conclude(progress: RunInProgress, trainer: Trainer, tasks: Tasks, team: Team) -> PolicyResult:
    run = progress.run
    learner, iteration = run.learner("best") if team.leads else (trainer.learner, 0)
    assert isinstance(learner, MAML)
    agent = agent_of(run, learner, tasks)
    result = policy_result(run, agent, iteration, "test", last_step(run.config), team)
    if not math.isfinite(result.score.mean):
        raise DivergenceError(
            f"Training ended, but adapting for {run.config.test_steps} step(s) diverges on test tasks. "
            "Evaluate with fewer --steps, or train with a lower --inner-lr."
        )
    if team.leads and (progress.trained or not (run.folder / REPORT).exists()):
        write_report(run, agent, result)
    return result
