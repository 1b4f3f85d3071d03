"""Training and testing a policy. This module is a `procedure.Procedure`."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fewstep.data.stream import Split
from fewstep.engine.allocator import keep_freed_memory
from fewstep.errors import DivergenceError, FewstepError, option
from fewstep.experiments.build import build_learner, drop_preconditioner
from fewstep.experiments.config import Config
from fewstep.experiments.data import Data
from fewstep.experiments.procedure import DIVERGED, Compared, OnEstimate, TestOptions, TrainAndScore
from fewstep.experiments.reinforcement.result import PolicyResult
from fewstep.experiments.reinforcement.tasks import difference_from, given_environment, tasks_of, tasks_of_run
from fewstep.experiments.resuming import OnStep, RunInProgress, run_to_resume
from fewstep.experiments.run import Run, iterations_made, open_run
from fewstep.files import sole_writer
from fewstep.inputs.kind import Layout
from fewstep.learners.base import Learner
from fewstep.learners.maml import MAML
from fewstep.rl.evaluation import returns, scored
from fewstep.rl.inner import Agent
from fewstep.rl.simulator import SimulationError
from fewstep.rl.tasks import Tasks
from fewstep.rl.trainer import Trainer
from fewstep.training.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from fewstep.training.distributed.startup import align

log = logging.getLogger("fewstep")

SHOWN_STEPS = 3  # the final test goes at least this far

_CHANGEABLE = ("test_steps", "test_episodes", "rollouts", "env", "device")


def train(
    config: Config,
    folder: Path,
    on_step: OnStep,
    processes: ProcessGroup = SINGLE_PROCESS,
    on_estimate: OnEstimate | None = None,
) -> PolicyResult:
    keep_freed_memory()
    training = config.training
    with tasks_of(config, given_environment(config)) as tasks:
        data = Data(config, None, Layout(preparation=tasks.simulator.spaces))
        processes.from_main(lambda: _check_resumable(folder, config, tasks))
        data.check_same_job(processes)
        trainer = build_policy_trainer(config, tasks, distributed=processes.size > 1)
        if on_estimate and (done := processes.from_main(lambda: iterations_made(folder))) < training.iterations:
            processes.from_main(
                lambda: on_estimate(_seconds(config, tasks, done) / min(processes.size, training.batch_size))
            )
        with sole_writer(folder) if processes.is_main else contextlib.nullcontext():
            progress = RunInProgress(folder, data, processes, lambda: trainer.engine, on_step)
            try:
                trainer.fit(
                    training.iterations,
                    validate_every=training.validate_every,
                    validation_episodes=training.validation_episodes,
                    validation_steps=config.learner.test_steps,
                    out=folder,
                    callback=progress.after_step if processes.is_main else None,
                )
                return _conclude(progress, trainer, tasks, processes)
            except (DivergenceError, SimulationError) as error:
                if not processes.is_main:
                    raise
                tasks.close()  # they may hold every file handle that there is
                raise type(error)(f"{error} {progress.kept()}") from error


def estimate_seconds(config: Config) -> float:
    keep_freed_memory()
    with tasks_of(config, given_environment(config)) as tasks:
        return _seconds(config, tasks, 0)


def evaluate(run: Run, options: TestOptions, processes: ProcessGroup = SINGLE_PROCESS) -> PolicyResult:
    keep_freed_memory()
    if options.fine_tuner is not None:
        raise FewstepError(
            f"{run.folder} is a policy, which adapts by its own steps. Leave out {option('fine_tuner')}."
        )
    if unused := [option(name) for name in options.changes if name not in _CHANGEABLE]:
        taken = ", ".join(map(option, _CHANGEABLE[:3]))
        raise FewstepError(f"{run.folder} is a policy, and has no {unused[0]}. It takes {taken}.")
    run = dataclasses.replace(run, config=run.config.updated({**options.changes, "env": run.config["env"]}))
    Data(run.config).check_same_job(processes)
    with tasks_of_run(run, options.changes.get("env")) as tasks:
        learner, iteration = run.learner(options.checkpoint)
        if options.without_preconditioner:
            drop_preconditioner(learner, run.config.method.name)
        result = _test(
            run, _agent(run, learner, tasks), iteration, options.split, run.config.learner.test_steps, processes
        )
    caveat = " ".join(run.caveats()) or None
    return dataclasses.replace(result, without_preconditioner=options.without_preconditioner, caveat=caveat)


def prepare_comparison(
    planned: Mapping[Path, Config], begun: Mapping[Path, Run], fine_tuner: str | None
) -> TrainAndScore:
    if fine_tuner:
        raise FewstepError(f"A policy adapts by its own steps. Leave out {option('fine_tuner')}.")
    for config in {config.method.name: config for config in planned.values()}.values():
        with tasks_of(config, given_environment(config)) as tasks:
            build_policy_trainer(config, tasks)

    def train_and_score(config: Config, folder: Path, on_step: OnStep) -> Compared:
        try:
            table = train(config, folder, on_step).returns
        except DivergenceError as error:
            log.warning(DIVERGED, folder, error)
            table = np.full((_last_step(config) + 1, config.training.test_episodes), math.nan)
        return Compared(scored(table[config.learner.test_steps]), open_run(folder).caveats(), returns=table)

    return train_and_score


def build_policy_trainer(config: Config, tasks: Tasks, distributed: bool = False) -> Trainer:
    learner = build_learner(config, Layout(preparation=tasks.simulator.spaces))
    assert isinstance(learner, MAML)
    training, trpo = config.training, dataclasses.asdict(config.trpo)
    return Trainer(
        learner,
        tasks,
        training.batch_size,
        preconditioner_lr=training.preconditioner_lr if trpo.pop("preconditioner_optimizer") == "adam" else None,
        seed=training.seed,
        engine=training.engine,
        distributed=distributed,
        **trpo,
    )


def _seconds(config: Config, tasks: Tasks, done: int) -> float:
    """The time for the iterations after `done`, their validations and the test, from a trainer that is then dropped."""
    training = config.training
    trainer, left = build_policy_trainer(config, tasks), training.iterations - done
    trainer.step()  # makes the environments, and maps memory
    clock = [time.perf_counter()]
    trainer.step()
    clock.append(time.perf_counter())
    returns(trainer.agent, "val", training.batch_size, 1, SINGLE_PROCESS)
    stage = (time.perf_counter() - clock[1]) / 2 / training.batch_size
    validated = math.ceil(left / training.validate_every) * training.validation_episodes
    stages = validated * (config.learner.test_steps + 1) + training.test_episodes * (_last_step(config) + 1)
    return left * (clock[1] - clock[0]) + stage * stages


def _last_step(config: Config) -> int:
    return max(config.learner.test_steps, SHOWN_STEPS)


def _check_resumable(folder: Path, config: Config, tasks: Tasks) -> None:
    """Refuse another environment. Its file may move, so it is known by its name, its spaces and its episodes."""
    if (run := run_to_resume(folder, config)) is None:
        return
    old, new, spaces = run.config.inputs.title, config.inputs.title, run.layout().preparation
    remedy = f"Give the same {option('env')}, or choose another {option('out')}."
    if (old, spaces) != (new, tasks.simulator.spaces):
        raise FewstepError(
            f"{folder} was trained on {old}, with {spaces}. This is {new}, with {tasks.simulator.spaces}. {remedy}"
        )
    if (own := given_environment(config)) and (difference := difference_from(run, own, tasks)):
        raise FewstepError(f"{folder} was trained on {old}, and this is another environment: {difference}. {remedy}")


def _agent(run: Run, learner: Learner, tasks: Tasks) -> Agent:
    assert isinstance(learner, MAML)
    return Agent(learner, tasks, "plain" if run.config.training.engine == "plain" else "auto")


def _test(run: Run, agent: Agent, iteration: int, split: Split, steps: int, processes: ProcessGroup) -> PolicyResult:
    align(processes, agent.learner)
    table = returns(agent, split, run.config.training.test_episodes, steps, processes)
    scores = scored(table[run.config.learner.test_steps])
    return PolicyResult(
        run=run, score=scores.summary(), scores=scores.values, iteration=iteration, split=split, returns=table
    )


def _conclude(progress: RunInProgress, trainer: Trainer, tasks: Tasks, processes: ProcessGroup) -> PolicyResult:
    from fewstep.experiments.reinforcement.report import write_report  # it brings matplotlib

    run = progress.run
    learner, iteration = run.learner("best") if processes.is_main else (trainer.learner, 0)
    agent = _agent(run, learner, tasks)
    result = _test(run, agent, iteration, "test", _last_step(run.config), processes)
    if not math.isfinite(result.mean):
        raise DivergenceError(
            f"Training ended, but adapting for {run.config.learner.test_steps} step(s) diverges on test tasks. "
            f"Evaluate with fewer {option('steps')}, or train with a lower {option('inner_lr')}."
        )
    if processes.is_main and progress.needs_report:
        write_report(run, agent, result)
    return result
