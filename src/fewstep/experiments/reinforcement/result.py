"""A policy's return on new tasks, after each number of adaptation steps."""

from dataclasses import dataclass
from typing import Any

from fewstep.experiments.result import Result
from fewstep.rl.evaluation import scored
from fewstep.rl.simulator import Array
from fewstep.training.checkpoints import finite_or_null
from fewstep.training.evaluation import Score


@dataclass(frozen=True, kw_only=True, repr=False)
class PolicyResult(Result):
    returns: Array  # (steps + 1, tasks). It may go on past the steps of `score`

    @property
    def by_steps(self) -> list[Score]:
        return [scored(row).summary() for row in self.returns]

    def record(self) -> dict[str, Any]:
        by_steps = [{"steps": k, "mean": each.mean, "ci95": each.ci95} for k, each in enumerate(self.by_steps)]
        return super().record() | {"by_steps": finite_or_null(by_steps)}

    def _details(self) -> list[str]:
        if len(self.returns) == 1:
            return super()._details()
        means = ", ".join(f"{each.mean:.4g}" for each in self.by_steps)
        return [*super()._details(), f"Return after 0 to {len(self.returns) - 1} steps: {means}"]
