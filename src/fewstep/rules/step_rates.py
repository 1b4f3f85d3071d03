"""The inner rates of MAML++."""

from collections.abc import Mapping

from torch import Tensor

from fewstep.errors import check_count
from fewstep.rules.base import Preconditioner, of_step


class StepRates(Preconditioner):
    """P(g) = rₖ·g at step k, with one learned r for each tensor and step, which starts at 1."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        check_count("steps", steps)
        self.steps = int(steps)

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        return {"rates": weight.new_ones(self.steps)}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        return of_step(learned["rates"], step) * gradient
