"""The meta-gradient by ordinary autograd. This is the plain path, and the compiled path is traced from it."""

import torch
from torch import Tensor, nn

from fewstep.data.episode import Episode
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.models.scaling import Scaling


def trainable(learner: nn.Module) -> list[nn.Parameter]:
    """List the parameters that are not frozen."""
    return [weight for weight in learner.parameters() if weight.requires_grad]


def task_gradient(learner: Learner, *episodes: Episode, batch: Batch | None = None) -> list[Tensor]:
    """Return the meta-loss, followed by its gradient for each trainable parameter, or zero where one is unused.

    Several episodes are tasks that interact, and give the sums.
    """
    weights = trainable(learner)
    with torch.enable_grad():
        loss = learner.batch_loss(episodes, batch or Batch(len(episodes)))
        if not loss.requires_grad:
            return [loss, *map(torch.zeros_like, weights)]
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return [loss.detach(), *gradients]


def has_hooks(learner: nn.Module) -> bool:
    """Whether the learner has hooks, which expect to see each pass and would see only the trace."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooks = [hook for module in learner.modules() for kind in kinds for hook in getattr(module, kind).values()]
    hooks += [hook for kind in kinds for hook in getattr(nn.modules.module, f"_global{kind}").values()]
    return not all(isinstance(hook, Scaling) for hook in hooks)
