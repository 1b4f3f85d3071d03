"""`fewstep evaluate`: a policy's return on new tasks, after each number of adaptation steps."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fewstep.data.stream import Split
from fewstep.errors import FewstepError
from fewstep.experiments.agreeing import check_same_job
from fewstep.experiments.config import flag
from fewstep.experiments.datasets import Data
from fewstep.experiments.maml_family import drop_preconditioner
from fewstep.experiments.policies.environment import tasks_of_run
from fewstep.experiments.result import Result
from fewstep.experiments.runs import Run, Which
from fewstep.learners.maml import MAML
from fewstep.rl.evaluation import returns, scored
from fewstep.rl.inner import Agent
from fewstep.rl.simulator import Array
from fewstep.rl.tasks import Tasks
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.distributed.joining import align
from fewstep.training.distributed.team import Team
from fewstep.training.evaluation import Score

_CHANGEABLE = ("test_steps", "test_episodes", "rollouts", "env", "device")


@dataclass(frozen=True, kw_only=True)
class PolicyResult(Result):
    returns: Array  # (steps + 1, tasks). It may go on past the steps of `score`

    @property
    def by_steps(self) -> list[Score]:
        return [scored(row).summary() for row in self.returns]

    def record(self) -> dict[str, Any]:
        by_steps = [{"steps": k, "mean": each.mean, "ci95": each.ci95} for k, each in enumerate(self.by_steps)]
        own = {"rollouts": self.config.rollouts, "by_steps": finite_or_null(by_steps)}
        return super().record() | dict.fromkeys(("ways", "shots", "queries")) | own

    def __str__(self) -> str:
        config = self.config
        bare = " without its preconditioner" if self.without_preconditioner else ""
        means = ", ".join(f"{each.mean:.4g}" for each in self.by_steps)
        lines = [
            f"{self.split} {self.score} ({config.method}{bare}, {self.steps} step(s) of {config.rollouts} rollouts, "
            f"{self.score.episodes} tasks, iteration {self.iteration})"
        ]
        if len(self.returns) > 1:
            lines.append(f"after 0 to {len(self.returns) - 1} steps: {means}")
        if self.caveat:
            lines.append(self.caveat)
        return "\n".join(lines)


def evaluate_policy(
    run: Run, changes: Mapping[str, Any], split: Split, which: Which, team: Team, without_preconditioner: bool
) -> PolicyResult:
    if idle := [flag(name) for name in changes if name not in _CHANGEABLE]:
        raise FewstepError(f"{run.folder} is a policy, and has no {idle[0]}. It takes --steps, --episodes, --rollouts.")
    run = dataclasses.replace(run, config=run.config.updated({**changes, "env": run.config.env}))
    check_same_job(team, Data(run.config, None))
    with tasks_of_run(run, changes.get("env")) as tasks:
        learner, iteration = run.learner(which)
        assert isinstance(learner, MAML)
        if without_preconditioner:
            drop_preconditioner(learner, run.config)
        result = policy_result(run, agent_of(run, learner, tasks), iteration, split, run.config.test_steps, team)
    return dataclasses.replace(result, without_preconditioner=without_preconditioner, caveat=run.caveat())


def agent_of(run: Run, learner: MAML, tasks: Tasks) -> Agent:
    return Agent(learner, tasks, "plain" if run.config.engine == "plain" else "auto")


def policy_result(run: Run, agent: Agent, iteration: int, split: Split, steps: int, team: Team) -> PolicyResult:
    config = run.config
    align(team, agent.learner)
    table = returns(agent, split, config.test_episodes, steps, team)
    return PolicyResult(scored(table[config.test_steps]).summary(), config, split, iteration, run.engine, returns=table)
