"""PAMELA, which learns rates and skip connections between inner steps."""

from collections.abc import Mapping

from torch import Tensor

from fewstep.errors import check_count
from fewstep.rules.base import InnerTask, Preconditioner, State, Tensors, of_step


class PAMELA(Preconditioner):
    """Scale each filter's gradient by a number Qₖ of its own at each step, and skip back at steps 2, 4, …

        θₖ₊₁ = θₖ − α·Qₖ ⊙ gₖ        and at those steps        θₖ₊₁ = (1 − pₖ)(θₖ − α·Qₖ ⊙ gₖ) + pₖ·θₖ₋₂

    Q starts at 1. Each tensor has one p for each skip, which starts at 0. Steps count from 0, so the first skip needs
    three of them. It acts on all adapted weights. These details were not checked against the authors' code.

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
        return of_step(learned["scales"], step).reshape(*gradient.shape[:1], *[1] * (gradient.ndim - 1)) * gradient

    def init(self, weights: Tensors, task: InnerTask) -> tuple[Tensors, State]:
        return weights, {name: weight.clone() for name, weight in weights.items() if self.steps > 2}

    def update(self, weights: Tensors, state: State, task: InnerTask, step: int) -> tuple[Tensors, State]:
        new, _ = super().update(weights, state, task, step)
        if self.steps <= 2 or step < 2 or step % 2:
            return new, state
        for name, learned in self.learned().items():  # the state holds the weights of two steps ago
            new[name] = new[name] + of_step(learned["skips"], step // 2 - 1) * (state[name] - new[name])
        return new, {name: weight.clone() for name, weight in weights.items()}
