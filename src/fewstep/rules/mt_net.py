"""MT-Net, which is T-Net with a learned choice of the units that adapt."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep.rules.base import InnerTask, State, Tensors
from fewstep.rules.t_net import TNet


class MTNet(TNet):
    """Each task draws a mask m over a layer's output units, with probabilities σ(ζ), and keeps it for all its steps.

        P(g) = T diag(m) Tᵀ g

    The logits ζ start at 0, and learn by straight-through Gumbel-softmax at temperature 1. The paper draws masks in
    testing too. Here testing uses their mean σ(ζ), as dropout does, so that adapting is deterministic. Reinforcement
    learning cannot use it, because TRPO must be able to repeat a step.

    Reference: Lee and Choi 2018, "Gradient-Based Meta-Learning with Learned Layerwise Metric and Subspace".
    """

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        return super().initial(weight) | {"logits": weight.new_zeros(len(weight))}

    def _masked(self, learned: Mapping[str, Tensor]) -> Tensor:
        return learned["t"] * (learned["mask"] if "mask" in learned else learned["logits"].sigmoid())

    def init(self, weights: Tensors, task: InnerTask) -> tuple[Tensors, State]:
        masks = {}
        for name, learned in self.learned().items() if self.training else ():
            if name not in self._matrix_of:
                logits = learned["logits"]
                soft = (logits + torch.rand_like(logits).logit(1e-6)).sigmoid()  # two Gumbels differ by a logistic
                masks[name] = (soft > 0.5).to(soft.dtype) + (soft - soft.detach())
        return weights, masks

    def update(self, weights: Tensors, state: State, task: InnerTask, step: int) -> tuple[Tensors, State]:
        learned, gradients = self.learned(), task.gradients(weights, skip_unused=True)
        for name, mask in state.items():
            learned[name]["mask"] = mask  # the layer's bias shares this dict
        directions = {n: self.precondition(g, learned[n], step) if n in learned else g for n, g in gradients.items()}
        return task.descend(weights, directions), state
