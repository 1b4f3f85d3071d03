"""What a test found."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fewstep.analysis.baselines import Baseline
from fewstep.analysis.sources import BySource
from fewstep.data.seen import LeftOut
from fewstep.data.stream import Split
from fewstep.experiments.config import Config
from fewstep.experiments.methods import METHODS
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.evaluation import Score


@dataclass(frozen=True)
class Result:
    """A score with the conditions that it was measured under."""

    score: Score
    config: Config
    split: Split
    iteration: int
    engine: str | None
    fine_tuner: str | None = None
    tasks: int | None = None  # of a table, which the episodes are from
    baselines: Sequence[Baseline] = ()  # for a table
    sources: BySource | None = None  # for Meta-Dataset
    caveat: str | None = None
    without_preconditioner: bool = False
    left_out: LeftOut | None = None  # which the caveat also tells

    @property
    def steps(self) -> int | None:
        stepping = self.fine_tuner == "steps" if self.fine_tuner else METHODS[self.config.method].takes_steps
        return self.config.test_steps if stepping else None

    def record(self) -> dict[str, Any]:
        config = self.config
        sources = self.sources.record() if self.sources else {}
        return finite_or_null(dataclasses.asdict(self.score) | sources) | {
            "tasks": self.tasks or self.score.episodes,
            "method": config.method,
            "ways": None if config.varying else config.episode_ways,
            "shots": None if config.varying else config.shots,
            "queries": None if config.varying else config.test_queries,
            "steps": self.steps,
            "fine_tuner": self.fine_tuner,
            "split": self.split,
            "iteration": self.iteration,
            "engine": self.engine,
            **({"without_preconditioner": True} if self.without_preconditioner else {}),
            **({"caveat": self.caveat} if self.caveat else {}),
            **({"left_out": self.left_out.record()} if self.left_out else {}),
        }

    def __str__(self) -> str:
        config, score = self.config, self.score
        tuner = f" with the fine-tuner {self.fine_tuner}" if self.fine_tuner else ""
        tuner += " without its preconditioner" if self.without_preconditioner else ""
        steps = "" if self.steps is None else f"{self.steps} steps, "
        count = f"{score.episodes} episodes of {self.tasks} task(s)" if self.tasks else f"{score.episodes} tasks"
        return (
            f"{self.split} {score} ({config.method}{tuner}, {config.task_shape}, {steps}"
            f"{count}, {score.normalization} normalization, iteration {self.iteration})"
        ) + (f"\n{self.caveat}" if self.caveat else "")
