"""The geometry-adaptive preconditioner."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from fewstep.devices import cast_like, to_float64
from fewstep.errors import check_choice, check_rate
from fewstep.rules.unfolded import UnfoldedPreconditioner

# Eigenvalue gaps below this share of the largest eigenvalue are rounding noise, and are damped whatever τ is.
NOISE = 1e-10


class GAP(UnfoldedPreconditioner):
    """Scale the singular values of the unfolded gradient by learned positive numbers.

        G = U Σ Vᵀ        P(G) = U M Σ Vᵀ = U M Uᵀ G

    M starts as the identity, so GAP starts as MAML. By default it acts on every adapted weight with two or more
    dimensions above 1, except the output layer's. `diagonals()` gives M.

    The authors' code trains M at the weights' rate and leaves tall matrices untransposed. This follows the paper.

    Args:
        gradient: "exact" lets U move in the meta-gradient. "detached" holds U constant, as the authors' code does,
            which is biased.
        tau: the exact form divides by gaps Δ = λᵢ − λⱼ between eigenvalues of G Gᵀ, and uses Δ/(Δ² + ε²) for 1/Δ,
            with ε ≈ τ(λᵢ + λⱼ). A smaller τ is less biased and lets larger spikes through. The step itself does not
            depend on it.
        mode: the weight's dimension, from 1, that gives G its rows. A tall G is transposed.

    Examples:
        >>> m = torch.tensor([2.0, 5.0]).mul(2).expm1().log() / 2  # M = diag(2, 5)
        >>> GAP().precondition(torch.tensor([[0.0, 1, 0], [3, 0, 0]]), {"m": m}, step=0).round().int().tolist()
        [[0, 5, 0], [6, 0, 0]]

    Reference: Kang et al. 2023, "Meta-Learning with a Geometry-Adaptive Preconditioner", arXiv 2304.01552.
    """

    def __init__(self, *, gradient: Literal["exact", "detached"] = "exact", tau: float = 0.01, mode: int = 1) -> None:
        super().__init__(mode=mode)
        check_choice("gradient", gradient, ("exact", "detached"))
        check_rate("tau", tau)
        self.gradient = gradient
        self.tau = tau

    def extra_repr(self) -> str:
        return f"gradient={self.gradient!r}, tau={self.tau}, mode={self.mode}"

    def _scale(self, matrix: Tensor, diagonal: Tensor) -> Tensor:
        return scale(matrix, diagonal, self.tau if self.gradient == "exact" else None)


@wrap_torch_function(lambda matrix, *_: (matrix,))
def scale(matrix: Tensor, diagonal: Tensor, tau: float | None) -> Tensor:
    """Return U M Uᵀ G. Without a τ, U is constant in the derivative."""
    with torch.autocast(matrix.device.type, enabled=False):
        eigenvalues, basis = _spectrum(matrix.detach())
        if tau is None:
            return _in_basis(matrix, diagonal, basis)
        return _MovingBasis.apply(matrix, diagonal, basis, eigenvalues, tau)


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues (descending) and eigenvectors of G Gᵀ. Float32 would lose the small eigenvalues."""
    double = to_float64(matrix)
    # eigh raises on NaN. A gradient that has diverged passes through instead, and is reported with its cause.
    gram = (double @ double.T).nan_to_num(0.0, 0.0, 0.0)
    eigenvalues, basis = torch.linalg.eigh(gram)
    return eigenvalues.flip(0).clamp(min=0), cast_like(basis.flip(1), matrix)


def _in_basis(matrix: Tensor, diagonal: Tensor, basis: Tensor) -> Tensor:
    return (basis * diagonal) @ basis.T @ matrix


class _MovingBasis(torch.autograd.Function):
    """U M Uᵀ G, differentiated with d(U M Uᵀ) = U (F ∘ (Uᵀ dA U)) Uᵀ, A = G Gᵀ, Fᵢⱼ = (Mᵢ − Mⱼ)/(λᵢ − λⱼ) damped."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, diagonal: Tensor, basis: Tensor, eigenvalues: Tensor, tau: float) -> Tensor:
        return _in_basis(matrix, diagonal, basis)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.tau = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        matrix, diagonal, basis, eigenvalues = ctx.saved_tensors
        with torch.autocast(matrix.device.type, enabled=False):
            # Work in units of σ₁, so that no scale of gradient overflows F, and a zero gradient divides nothing.
            largest = eigenvalues[0].sqrt().clamp(min=torch.finfo(matrix.dtype).tiny)
            relative = eigenvalues / largest / largest
            gap = relative[:, None] - relative
            damping = ctx.tau * (relative[:, None] + relative) + NOISE
            coupling = (diagonal[:, None] - diagonal) * cast_like(gap / (gap * gap + damping * damping), matrix)

            unit = cast_like(largest, matrix)
            rotated, rotated_upstream = basis.T @ (matrix / unit), basis.T @ upstream
            overlap = rotated_upstream @ rotated.T
            turning = (coupling * (overlap + overlap.T)) @ rotated
            to_matrix = basis @ (diagonal[:, None] * rotated_upstream + turning)
            return to_matrix, (rotated_upstream * rotated).sum(1) * unit, None, None, None
