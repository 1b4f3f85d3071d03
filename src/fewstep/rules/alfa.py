"""ALFA, which generates an inner rate and a weight decay for each task, layer and step."""

import torch
from torch import nn

from fewstep.rules.base import InnerRule, InnerTask, State, Tensors


class ALFA(InnerRule):
    """Let a small MLP set each weight tensor's rate and decay at every step.

        θₗ ← (1 − α·bₗ·Bₗₖ)·θₗ − α·aₗ·Aₗₖ·gₗ        (a, b) = MLP(the mean of each θₗ, the mean of each gₗ)

    A and B are learned for each tensor l and step k, and start at 1 and 0.0005. Steps past those trained with reuse
    the last values. It acts on all adapted weights.

    The authors learn α·A and α·B themselves, and start the MLP at random, so that some first rates are negative. Here
    it starts at a = b = 1, so ALFA starts as MAML with a slight decay.

    The means also pass through tanh here, which leaves small ones almost unchanged. Without it the rates grow with the
    gradient, and in regression one large gradient can make the weights overflow within five steps.

    Reference: Baik et al. 2020, "Meta-Learning with Adaptive Hyperparameters".
    """

    def build(self, weights: Tensors) -> None:
        size, shape = 2 * len(weights), (max(self.training_steps, 1), len(weights))
        last = nn.Linear(size, size)
        nn.init.zeros_(last.weight)
        nn.init.ones_(last.bias)
        self.generator = nn.Sequential(nn.Linear(size, size), nn.ReLU(), last)
        self.rates = nn.Parameter(torch.ones(shape))
        self.decays = nn.Parameter(torch.full(shape, 5e-4))

    def update(self, weights: Tensors, state: State, task: InnerTask, step: int) -> tuple[Tensors, State]:
        gradients, step = task.gradients(weights), min(step, len(self.rates) - 1)
        means = torch.stack([tensor.mean() for tensor in (*weights.values(), *gradients.values())])
        a, b = self.generator(means.tanh()).chunk(2)
        factors = zip(weights, a * self.rates[step], b * self.decays[step], strict=True)
        directions = {name: rate * gradients[name] + decay * weights[name] for name, rate, decay in factors}
        return task.descend(weights, directions), state
