"""MeTAL, which adds learned losses that adapt to the task."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.errors import FewstepError
from fewstep.rules.base import InnerRule, InnerTask, State, Tensors


class MeTAL(InnerRule):
    """Descend the support loss plus a learned loss, which each training step has its own network for.

        θ ← θ − α·∇(L_support + ℓ(L_support, the mean of each θₗ, outputs, targets) + ℓ′(those means, outputs, entropy))

    ℓ and ℓ′ are MLPs, whose weights a second MLP scales and shifts for the task. The authors' MLPs read all of an
    example's outputs at once. Ours read one output at a time and average, so any number of classes works.

    Args:
        transductive: add ℓ′, which reads the queries' outputs, as the paper does. Scores are then marked as
            transductive. `adapt` has no queries, so there ℓ′ reads the support set's outputs.

    Reference: Baik et al. 2021, "Meta-Learning with Task-Adaptive Loss Function for Few-Shot Learning".
    """

    def __init__(self, *, transductive: bool = False) -> None:
        super().__init__()
        self.transductive = bool(transductive)

    def build(self, weights: Tensors) -> None:
        size, steps = len(weights), range(max(self.training_steps, 1))
        self.support_losses = nn.ModuleList(LearnedLoss(size + 3) for _ in steps)
        self.query_losses = nn.ModuleList(LearnedLoss(size + 2) for _ in steps if self.transductive)

    def update(self, weights: Tensors, state: State, task: InnerTask, step: int) -> tuple[Tensors, State]:
        step = min(step, len(self.support_losses) - 1)

        def total_loss(weights: Tensors) -> Tensor:
            outputs, means = task.outputs(weights), torch.stack([weight.mean() for weight in weights.values()])
            loss, targets = task.loss(weights, outputs), _like_outputs(task.targets, outputs)
            loss = loss + self.support_losses[step](torch.cat([loss[None], means]), outputs, targets)
            if not self.transductive:
                return loss
            queries = task.query_outputs(weights)
            logs = torch.zeros_like(queries) if task.targets.is_floating_point() else queries.log_softmax(-1)
            entropy = -(logs.exp() * logs).sum(-1, keepdim=True)  # 0 in regression
            return loss + self.query_losses[step](means, queries, entropy.expand_as(queries))

        return task.descend(weights, task.gradients(weights, total_loss)), state


class LearnedLoss(nn.Module):
    """Maps a task's summary (size − 2,) and two tensors shaped like the outputs to one number."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(size, size, bias=False)  # a bias here would get no meta-gradient
        self.output = nn.Linear(size, 1, bias=False)
        self.adapter = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 4))
        self.gates = nn.Parameter(torch.zeros(4))

    def forward(self, summary: Tensor, outputs: Tensor, other: Tensor) -> Tensor:
        rows = torch.cat([summary.expand(outputs.numel(), -1), outputs.reshape(-1, 1), other.reshape(-1, 1)], 1)
        rows = F.layer_norm(rows, rows.shape)
        scale, shift, output_scale, output_shift = self.gates * self.adapter(rows.mean(0))
        hidden = F.linear(rows, (1 + scale) * self.hidden.weight + shift).relu()
        return F.linear(hidden, (1 + output_scale) * self.output.weight + output_shift).mean()


def _like_outputs(targets: Tensor, outputs: object) -> Tensor:
    """Return real targets as they are, and class labels one-hot."""
    if isinstance(outputs, Tensor):
        if not targets.is_floating_point() and targets.shape == outputs.shape[:-1]:
            targets = targets[..., None] == torch.arange(outputs.shape[-1], device=targets.device)
        if targets.numel() == outputs.numel():
            return targets.to(outputs.dtype)
    raise FewstepError("MeTAL needs one tensor of outputs, with one number for each target or class. Use another rule.")
