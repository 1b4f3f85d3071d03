"""TRPO's surrogate objective and KL divergence, on one task's stored episodes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fewstep.rl.advantages import Experience
from fewstep.rl.paths import Plain

Product = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Linearized(NamedTuple):
    surrogate: Tensor
    gradient: Sequence[Tensor]
    product: Product | None  # v ↦ H v, for the KL's Hessian H


class Objective:
    """One task's surrogate and KL, as functions of the learner's parameters.

        surrogate = mean(A·π′(a)/π(a))        kl = mean KL(π ‖ π′)

    π is the adapted policy that ran the last episodes. π′ is the policy that the learner gives now, by adapting again
    on the earlier episodes.
    """

    def __init__(self, path: Plain, stored: Sequence[Experience]) -> None:
        self._path, self._actions = path, path.network.spaces.actions
        *self._before, self._after = stored

    @torch.enable_grad()
    def linearized(self, parameters: Sequence[Tensor], curved: int) -> Linearized:
        """Differentiate at the current learner, where π′ = π. The Hessian covers the first `curved` parameters.

        Where π′ = π, H = Jᵀ F J exactly, with J the Jacobian of the adapted weights and F the KL's Hessian in those.
        So no third derivative of the inner loss is taken.
        """
        adapted = self._adapted()
        at = self._path.at(adapted, self._after.observations)
        self._old = at.outputs
        surrogate, slope = self._surrogate(at.outputs), at.gradient(self._surrogate).requires_grad_()
        gradient = torch.autograd.grad(adapted, parameters, slope, create_graph=curved > 0, materialize_grads=True)
        if not curved:
            return Linearized(surrogate, gradient, None)
        fisher = at.hessian(self._kl, at_minimum=True)

        def product(vector: Sequence[Tensor]) -> Sequence[Tensor]:
            # gradient = Jᵀ slope, except for a part that a hook has replaced with a constant.
            pairs = [pair for pair in zip(gradient[:curved], vector, strict=True) if pair[0].requires_grad]
            (moved,) = torch.autograd.grad([p for p, _ in pairs], slope, [v for _, v in pairs], retain_graph=True)
            own = parameters[:curved]
            return torch.autograd.grad(adapted, own, fisher(moved), retain_graph=True, materialize_grads=True)

        return Linearized(surrogate, [part.detach() for part in gradient], product)

    @torch.no_grad()
    def measured(self) -> Tensor:
        """Return the surrogate and the KL after the learner has been changed."""
        outputs = self._path.at(self._adapted(), self._after.observations).outputs
        return torch.stack([self._surrogate(outputs), self._kl(outputs)])

    def _adapted(self) -> Tensor:
        return self._path.flat(self._path.adapt(self._before).tensors)

    def _surrogate(self, outputs: Tensor) -> Tensor:
        actions, advantages = self._after.taken[:, : self._actions.size], self._after.taken[:, -1]
        new, old = (self._actions.log_probability(each, actions) for each in (outputs, self._old))
        return (advantages * (new - old).exp()).mean()

    def _kl(self, outputs: Tensor) -> Tensor:
        return self._actions.kl(self._old, outputs).mean()
