"""The result of a test."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewstep.analysis.baselines import Baseline
from fewstep.analysis.group_errors import Errors
from fewstep.analysis.sources import BySource
from fewstep.data.seen import LeftOut
from fewstep.data.stream import Split
from fewstep.experiments.run import Run
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.evaluation import Score


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """A run's score on held-out tasks, with the conditions that it was measured under.

    Attributes:
        scores: each task's score. Where a table has a task column, there is one for each of its test values.
        iteration: of the checkpoint that was tested.
        errors: for a table with a task column, the errors in the target's units. The first are of the scored tasks.
        baselines: what simple models score on the same tasks, for a table, or else the frozen backbone.
        caveat: what was left out of the test, and anything else that bears on the score.
    """

    run: Run
    score: Score
    scores: Sequence[float]
    iteration: int
    split: Split = "test"
    fine_tuner: str | None = None
    without_preconditioner: bool = False
    groups: int | None = None  # the patients or machines that the episodes are from
    errors: Sequence[Errors] = ()
    baselines: Sequence[Baseline] = ()
    sources: BySource | None = None
    caveat: str | None = None
    left_out: LeftOut | None = None  # which the caveat also tells

    @property
    def mean(self) -> float:
        return self.score.mean

    @property
    def ci95(self) -> float:
        """Half the width of the mean's 95% interval."""
        return self.score.ci95

    @property
    def metric(self) -> str:
        """What the scores are: "accuracy" as a fraction, "mse" or "return"."""
        return self.score.metric

    @property
    def folder(self) -> Path:
        """The run's folder, for `fewstep.adapt` and `fewstep.load_learner`. It holds report.html."""
        return self.run.folder

    @property
    def steps(self) -> int | None:
        """The gradient steps taken in each task, if there were any."""
        stepping = self.fine_tuner == "steps" if self.fine_tuner else self.run.config.method.takes_steps
        return self.run.config.learner.test_steps if stepping else None

    def record(self) -> dict[str, Any]:
        """What `--json` prints."""
        sources = self.sources.record() if self.sources else {}
        return finite_or_null(dataclasses.asdict(self.score) | sources) | {
            "tasks": self.groups or self.score.episodes,
            "method": self.run.config.method.name,
            **self.run.config.inputs.task_record(),
            "steps": self.steps,
            "fine_tuner": self.fine_tuner,
            "split": self.split,
            "iteration": self.iteration,
            "engine": self.run.engine,
            **({"errors": [each.record() for each in self.errors]} if self.errors else {}),
            **({"without_preconditioner": True} if self.without_preconditioner else {}),
            **({"caveat": self.caveat} if self.caveat else {}),
            **({"left_out": self.left_out.record()} if self.left_out else {}),
        }

    def __repr__(self) -> str:
        name, tasks = self.run.config.method.name, len(self.scores)
        return f"<Result of {name} in {self.folder}: {self.split} {self.score} over {tasks:,} tasks>"

    def __str__(self) -> str:
        return "\n".join(filter(None, [f"{self.split} {self.score} (95% interval)", *self._details(), self.caveat]))

    def _details(self) -> list[str]:
        config, how = self.run.config, ""
        if self.fine_tuner:
            how += f", adapted by the fine-tuner {self.fine_tuner}"
        if self.without_preconditioner:
            how += ", without its preconditioner"
        if self.steps is not None:
            how += f", with {self.steps} gradient step{'' if self.steps == 1 else 's'} in each task"
        lines = [
            f"Measured on {config.inputs.describe_test(self.score.episodes, self.groups)}.",
            f"The model is {config.method.name} after {self.iteration:,} iterations{how}.",
        ]
        if self.errors:
            lines[0] += " Those were its first rows." if self.errors[0].in_order else " Those were drawn at random."
        if config.method.family == "tuning" and self.iteration == 0:
            lines.append("Training did not help in validation. The run keeps the better of plain tuning and no tuning.")
        if self.score.transductive:
            lines.append("The score is transductive: each prediction depended on the task's other queries.")
        return lines
