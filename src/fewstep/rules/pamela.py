"""Learned rates and skip connections along the inner loop's path."""

from collections.abc import Mapping

from torch import Tensor

from fewstep.errors import check_count
from fewstep.rules.base import Preconditioner, Step, Tensors, carried, of_step, per_row


class PAMELA(Preconditioner):
    """Scale each filter's gradient by a number Qₖ of its own at each step, and skip back at steps 2, 4, …

        θₖ₊₁ = θₖ − α·Qₖ ⊙ gₖ        and at those steps        θₖ₊₁ = (1 − pₖ)(θₖ − α·Qₖ ⊙ gₖ) + pₖ·θₖ₋₂

    Q starts at 1. Each tensor has one p for each skip, which starts at 0. Steps count from 0, so the first skip needs
    three of them. These details were not checked against the authors' code.

    Args:
        steps: as many as the learner trains with. Further steps reuse the last Q and the last p.

    Reference: Rajasegaran et al. 2020, "Meta-learning the Learning Trends Shared Across Tasks".
    """

    def __init__(self, steps: int) -> None:
        super().__init__()
        check_count("steps", steps)
        self.steps = int(steps)

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        skips = {"skips": weight.new_zeros((self.steps - 1) // 2)} if self.steps > 2 else {}
        return {"scales": weight.new_ones(self.steps, *weight.shape[:1])} | skips

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        return per_row(of_step(learned["scales"], step), gradient) * gradient

    def _begin(self, weights: Mapping[str, Tensor]) -> Tensors:
        return {carried(name): weights[name].clone() for name in self._index if self.steps > 2}

    def _step(self, step: Step) -> Tensors:
        new = super()._step(step)
        if self.steps > 2 and step.number >= 2 and step.number % 2 == 0:
            learned = self.learned()
            for name in step.gradients:
                share = of_step(learned[name]["skips"], step.number // 2 - 1)
                new[name] = new[name] + share * (step.state[carried(name)] - new[name])
                new[carried(name)] = step.state[name].clone()
        return new
