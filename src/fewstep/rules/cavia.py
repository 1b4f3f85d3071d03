"""CAVIA, which adapts only a context vector."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep.errors import check_count
from fewstep.rules.base import InnerTask, Preconditioner, State, Tensors, check_matrix


class CAVIA(Preconditioner):
    """The adapted weights are θ + A c, with A learned, and only the context c takes steps, from 0.

    A step on c moves them all together along A Aᵀ g, so the model needs no new input:

        P(g) = A Aᵀ g        with g the gradients of all those weights, joined

    The learner's `adapted` says where the context enters. The first layer's bias is the same as joining c to the
    input. A BatchNorm layer's weight and bias give the paper's scale and shift for each channel. It acts on all
    adapted weights. A starts at random, so CAVIA does not start as MAML.

    Args:
        size: the length of c.

    Reference: Zintgraf et al. 2019, "Fast Context Adaptation via Meta-Learning".
    """

    def __init__(self, size: int = 100) -> None:
        super().__init__()
        check_count("The context's size", size)
        self.size = int(size)

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        check_matrix(weight.numel(), self.size)
        return {"a": (torch.randn(weight.numel(), self.size) / self.size**0.5).to(weight)}  # A Aᵀ averages I

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        return _through_context({"": gradient}, {"": learned})[""]

    def update(self, weights: Tensors, state: State, task: InnerTask, step: int) -> tuple[Tensors, State]:
        gradients = task.gradients(weights, skip_unused=True)
        return task.descend(weights, _through_context(gradients, self.learned()) if gradients else {}), state


def _through_context(gradients: Tensors, learned: Mapping[str, Mapping[str, Tensor]]) -> Tensors:
    """Return A Aᵀ g for the joined gradients g."""
    of_context = torch.stack([g.reshape(1, -1) @ learned[name]["a"] for name, g in gradients.items()]).sum(0)
    return {name: (of_context @ learned[name]["a"].T).view(gradient.shape) for name, gradient in gradients.items()}
