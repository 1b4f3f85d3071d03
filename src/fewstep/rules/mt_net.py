"""T-Net with a learned choice of the units that adapt."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep.rules.base import Step, Tensors, carried, descended
from fewstep.rules.t_net import TNet


class MTNet(TNet):
    """Each task draws a mask m over a layer's output units, with probabilities σ(ζ), and keeps it for all its steps.

        P(g) = T diag(m) Tᵀ g

    The logits ζ start at 0, and learn by straight-through Gumbel-softmax at temperature 1. The paper draws masks in
    testing too. Here testing uses their mean σ(ζ), as dropout does, so that adapting is deterministic.

    Reference: Lee and Choi 2018, "Gradient-Based Meta-Learning with Learned Layerwise Metric and Subspace".
    """

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        return super().initial(weight) | {"logits": weight.new_zeros(len(weight))}

    def _kept(self, learned: Mapping[str, Tensor]) -> Tensor:
        return learned["t"] * (learned["mask"] if "mask" in learned else learned["logits"].sigmoid())

    def _begin(self, weights: Mapping[str, Tensor]) -> Tensors:
        masks = {}
        for index, layer in enumerate(self.layers if self.training else ()):
            logits = dict(layer.named_parameters())["logits"]
            soft = (logits + torch.rand_like(logits).logit(1e-6)).sigmoid()  # two Gumbels differ by a logistic
            masks[carried(f"mask{index}")] = (soft > 0.5).to(soft.dtype) + (soft - soft.detach())
        return masks

    def _step(self, step: Step) -> Tensors:
        learned = self.learned()
        for name, index in self._index.items() if self.training else ():
            learned[name]["mask"] = step.state[carried(f"mask{index}")]
        return descended(step, {n: self.precondition(g, learned[n], step.number) for n, g in step.gradients.items()})
