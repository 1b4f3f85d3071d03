"""An inner rule of one's own: gradient steps with a learned momentum.

fewstep compare sinusoid --methods maml examples/momentum.py:Momentum
"""

import torch

import fewstep


class Momentum(fewstep.InnerRule):
    def build(self, weights):
        self.decay = torch.nn.Parameter(torch.tensor(0.5))

    def init(self, weights, task):
        return weights, {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def update(self, weights, velocity, task, step):
        gradients = task.gradients(weights)
        velocity = {name: self.decay * velocity[name] + gradients[name] for name in weights}
        return task.descend(weights, velocity), velocity
