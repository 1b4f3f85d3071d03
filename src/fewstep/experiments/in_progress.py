"""A run's folder while a trainer fills it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from fewstep.experiments.datasets import Data
from fewstep.experiments.runs import REPORT, Run, begin_run, check_target, iterations_made
from fewstep.files import remove
from fewstep.training.distributed.team import Team
from fewstep.training.evaluation import Score

OnStep = Callable[[int, float, Score | None], object]


class RunInProgress:
    """The team's first process holds the folder. `engine` gives the path that the trainer has taken."""

    def __init__(self, folder: Path, data: Data, team: Team, engine: Callable[[], str | None], on_step: OnStep) -> None:
        self.run, self.trained = team.from_leader(lambda: _begin(folder, data)), False
        self._engine, self._on_step = engine, on_step

    def after_step(self, iteration: int, value: float, score: Score | None) -> None:
        if not self.trained:  # a report that is there afterwards is of the finished run
            remove(self.run.folder / REPORT)
            self.trained = True
        if self.run.engine != self._engine():
            self.run = dataclasses.replace(self.run, engine=self._engine())
            self.run.save()
        self._on_step(iteration, value, score)

    def kept(self) -> str:
        folder = self.run.folder
        return f"{folder} keeps its last good checkpoint, from iteration {iterations_made(folder)}."


def _begin(folder: Path, data: Data) -> Run:
    before = check_target(folder, data.config)
    if before is not None and before.config.test_episodes != data.config.test_episodes:
        remove(folder / REPORT)
    return begin_run(folder, data)
