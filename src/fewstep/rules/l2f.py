"""L2F (learn to forget), which shrinks each layer's starting weights to suit the task."""

import torch
from torch import nn

from fewstep.rules.base import InnerRule, InnerTask, State, Tensors


class L2F(InnerRule):
    """Multiply each weight tensor by a factor between 0 and 1, and then take MAML's steps.

        θₗ ← γₗ·θₗ        γ = sigmoid(MLP(the mean of each tensor's support gradient))

    It acts on all adapted weights, and does so even with 0 steps. γ starts near ½, as in the authors' code, so L2F
    suits a model that is trained from scratch. That code treats the mean gradients as constants. Here the
    meta-gradient flows through them too, unless the learner is first order.

    Reference: Baik et al. 2020, "Learning to Forget for Meta-Learning".
    """

    def build(self, weights: Tensors) -> None:
        size = len(weights)
        hidden = nn.Linear(size, size)
        hidden.bias.detach().abs_()  # the inputs are near 0, so a unit with a negative bias would never be active
        self.attenuator = nn.Sequential(hidden, nn.ReLU(), nn.Linear(size, size), nn.Sigmoid())

    def init(self, weights: Tensors, task: InnerTask) -> tuple[Tensors, State]:
        factors = self.attenuator(torch.stack([gradient.mean() for gradient in task.gradients(weights).values()]))
        return {name: factor * weights[name] for name, factor in zip(weights, factors, strict=True)}, {}

    def update(self, weights: Tensors, state: State, task: InnerTask, step: int) -> tuple[Tensors, State]:
        return task.descend(weights, task.gradients(weights)), state
