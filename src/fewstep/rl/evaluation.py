"""Measuring a learner's return on held-out tasks."""

import logging
import math

import numpy as np

from fewstep.data.stream import Split
from fewstep.errors import DivergenceError, check_count
from fewstep.learners.maml import MAML
from fewstep.rl.inner import Agent
from fewstep.rl.simulator import Array
from fewstep.rl.tasks import Tasks
from fewstep.training.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from fewstep.training.distributed.startup import aligned, join
from fewstep.training.evaluation import Score, TaskScores

log = logging.getLogger("fewstep")

_NUMBERS_AT_ONCE = 2**25


def evaluate(
    learner: MAML, tasks: Tasks, *, episodes: int = 100, steps: int | None = None, distributed: bool = False
) -> Score:
    """Return the mean return after adapting, on test tasks that are the same every time.

    Args:
        learner: the learner to score. It is not changed.
        tasks: the environment's tasks.
        episodes: how many tasks. Each one's return is the mean of its rollouts.
        steps: adaptation steps, 0 included. By default as many as in training.
        distributed: share the tasks among torchrun's processes. Each gets the score of the first one's learner.
    """
    agent = Agent(learner, tasks, "auto")
    steps = learner.steps if steps is None else steps
    check_count("episodes", episodes)
    check_count("steps", steps, minimum=0)
    processes = join() if distributed else SINGLE_PROCESS
    with processes.synchronized(), aligned(processes, learner):
        return scored(returns(agent, "test", episodes, steps, processes)[-1]).summary()


def returns(agent: Agent, split: Split, count: int, steps: int, processes: ProcessGroup) -> Array:
    """Return (steps + 1, count): each task's return after 0, 1, … steps, and NaN once adapting diverges."""
    tasks, table, share = agent.tasks, np.full((steps + 1, count), math.nan), processes.share(count)
    spaces = tasks.simulator.spaces
    per_episode = tasks.horizon * (spaces.observations + spaces.actions.units)
    chunk = max(1, min(tasks.simulator.at_once, _NUMBERS_AT_ONCE // per_episode) // tasks.rollouts)
    for first in share[::chunk]:
        indices = range(first, min(first + chunk, share.stop))
        try:
            for number, stage in enumerate(agent.walk([tasks.sample(split, index) for index in indices], steps)):
                table[number, indices] = stage.rollouts.returns
        except DivergenceError as error:
            log.debug("Adapting diverged: %s.", error)
    return np.concatenate(processes.gather(table[:, share]), 1)


def scored(values: Array) -> TaskScores:
    return TaskScores("return", values.tolist(), "none")
