"""ModGrad, which modulates the gradient by the result of a trial step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep.errors import check_count
from fewstep.rules.base import InnerTask, Preconditioner, State, Tensors, check_matrix, is_hidden_matrix


class ModGrad(Preconditioner):
    """Multiply the gradient by a matrix of rank one, which small MLPs make from a context v that all layers share.

        P(g) = ReLU(u(v) w(v)ᵀ) ⊙ g        v = −∇ᵥ L_support(θ − α·P(g)), taken at v = 0

    u and w start near 1. The authors' code takes one gradient and refines v several times, and lets each MLP mix five
    candidates. Here every step takes a new gradient and makes one trial. By default it acts on hidden matrices.

    Args:
        size: the length of v.

    Reference: Simon et al. 2020, "On Modulating the Gradient for Meta-Learning".
    """

    def __init__(self, size: int = 300) -> None:
        super().__init__()
        check_count("The context's size", size)
        self.size = int(size)

    def acts_on(self, weight: Tensor, in_output_layer: bool) -> bool:
        return is_hidden_matrix(weight, in_output_layer)

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        rows = weight.shape[:1].numel() * weight.shape[2:3].numel()  # outputs × the filter's height
        values = {}
        for side, n in (("u", rows), ("w", weight.numel() // rows)):
            check_matrix(n, n)
            values[f"{side}_in"], values[f"{side}_in_bias"] = torch.randn(self.size, n) / self.size**0.5, torch.rand(n)
            values[f"{side}_out"], values[f"{side}_out_bias"] = torch.randn(n, n) / n, torch.ones(n)
        return {name: value.to(weight) for name, value in values.items()}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        """Return P(gradient) for the context v = 0."""
        return _modulated(gradient, learned, gradient.new_zeros(1, self.size))

    def update(self, weights: Tensors, state: State, task: InnerTask, step: int) -> tuple[Tensors, State]:
        learned, training = self.learned(), torch.is_grad_enabled()
        if not (gradients := task.gradients(weights, skip_unused=True)):
            return weights, state

        def stepped(context: Tensor) -> Tensors:
            return task.descend(weights, {name: _modulated(g, learned[name], context) for name, g in gradients.items()})

        zero = next(iter(gradients.values())).new_zeros(1, self.size).requires_grad_()
        with torch.enable_grad():
            trial = stepped(zero)
        slopes = task.gradients({name: trial[name] for name in gradients}, skip_unused=True)
        (slope,) = torch.autograd.grad([trial[n] for n in slopes], zero, [*slopes.values()], create_graph=training)
        return stepped(-slope), state


def _modulated(gradient: Tensor, learned: Mapping[str, Tensor], context: Tensor) -> Tensor:
    u, w = (
        (context @ learned[f"{s}_in"] + learned[f"{s}_in_bias"]).relu() @ learned[f"{s}_out"] + learned[f"{s}_out_bias"]
        for s in "uw"
    )
    return (u.T * w).relu().view(gradient.shape) * gradient
