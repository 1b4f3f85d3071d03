"""Gathering what a policy's report shows."""

import contextlib
import itertools

from fewstep.errors import DivergenceError
from fewstep.experiments.reinforcement.result import PolicyResult
from fewstep.experiments.run import REPORT, Run
from fewstep.files import write_whole
from fewstep.report import policy_page
from fewstep.report.page import Section
from fewstep.rl.cheetah import VELOCITY, Cheetah
from fewstep.rl.inner import Agent
from fewstep.rl.rollouts import Rollouts
from fewstep.rl.tasks import Task

_GOALS = 4
_VELOCITIES = 12


def write_report(run: Run, agent: Agent, result: PolicyResult) -> None:
    config, behaviour = run.config, []
    with contextlib.suppress(DivergenceError):
        behaviour = _behaviour(config.inputs.dataset, agent, max(config.learner.test_steps, 1), result)
    page = policy_page.policy_page(
        title=f"{config.method.title} on {config.inputs.title}",
        score=result.score,
        result=result.record(),
        settings=config.in_effect(),
        history=run.history(),
        by_steps=result.by_steps,
        learner=agent.learner,
        behaviour=behaviour,
    )
    write_whole(run.folder / REPORT, page.encode(errors="replace"))


def _behaviour(dataset: str, agent: Agent, steps: int, result: PolicyResult) -> list[Section]:
    if dataset == "environment":
        return [policy_page.each_task_section(result.returns[0], result.returns[steps], steps)]
    drawn = _shown(dataset, agent)
    before, *_, after = (stage.rollouts for stage in agent.walk(drawn, steps))
    values = [task.value for task in drawn]
    if isinstance(simulator := agent.tasks.simulator, Cheetah):
        old, new = (each.observations[..., VELOCITY] for each in (before, after))
        return policy_page.velocity_sections(values, old, new, simulator.seconds, steps, dataset == "cheetah-velocity")
    return [policy_page.paths_section(values, _paths(before), _paths(after), steps)]


def _paths(rollouts: Rollouts) -> policy_page.Paths:
    return [
        [rollouts.observations[: length + 1, task, episode] for episode, length in enumerate(lengths)]
        for task, lengths in enumerate(rollouts.lengths)
    ]


def _shown(dataset: str, agent: Agent) -> list[Task]:
    """The first test tasks, or the first of each direction."""
    tasks = (agent.tasks.sample("test", index) for index in itertools.count())
    if dataset == "cheetah-direction":
        return [next(task for task in tasks if task.value == way) for way in (1, -1)]
    return list(itertools.islice(tasks, _GOALS if dataset == "navigation" else _VELOCITIES))
