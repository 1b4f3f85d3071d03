"""What every preconditioner has in common."""

import abc
import copy
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from fewstep.errors import FewstepError

Tensors = dict[str, Tensor]

MAX_LEARNED = 2**28  # numbers in one learned matrix


class Step(NamedTuple):
    """One inner step of one task."""

    state: Tensors  # the model's tensors, and what `_begin` made
    gradients: Tensors  # of the support loss, for the weights that are preconditioned
    number: int
    lr: float
    gradients_at: Callable[[Tensors], Tensors]  # the same gradients, had those weights other values


class Preconditioner(nn.Module, abc.ABC):
    """The P of the inner step θ ← θ − α·P(g), written for one weight of one task.

    A subclass says what is learned for a weight (`initial`) and what is done to its gradient (`precondition`).
    The learner calls `initial` once per weight, and the results become this module's parameters.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self._index: dict[str, int] = {}
        self._shapes: dict[str, torch.Size] | None = None  # of the weights that it serves, once a learner has it

    @abc.abstractmethod
    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        """The starting values of what is learned for `weight`, under names of your choice."""

    @abc.abstractmethod
    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        """P(gradient), in the gradient's shape. `step` counts from 0, and may pass the number trained with."""

    def acts_on(self, weight: Tensor, in_output_layer: bool) -> bool:
        """Whether an adapted weight is preconditioned when no name pattern decides. By default, all are."""
        return True

    def learned(self) -> dict[str, dict[str, Tensor]]:
        """What has been learned so far, by the name of the model's weight."""
        return {name: dict(self.layers[index].named_parameters()) for name, index in self._index.items()}

    def _begin(self, weights: Mapping[str, Tensor]) -> Tensors:
        """What a task carries from step to step besides its weights, under names from `carried`."""
        return {}

    def _step(self, step: Step) -> Tensors:
        """The entries of the state that change. A rule that spans weights or steps replaces this."""
        learned = self.learned()
        directions = {name: self.precondition(g, learned[name], step.number) for name, g in step.gradients.items()}
        return descended(step, directions)

    def _attached(self, weights: Mapping[str, Tensor]) -> Self:
        """Create the parameters for `weights`. An instance that already serves a learner is copied first."""
        own = copy.deepcopy(self) if self._index else self
        layers = nn.ModuleList()
        for name, weight in weights.items():
            try:
                values = own.initial(weight.detach())
            except FewstepError as error:
                raise FewstepError(f"{type(self).__name__} cannot act on {name!r}: {error}") from None
            layers.append(nn.ParameterDict({key: nn.Parameter(value.clone()) for key, value in values.items()}))
        own.layers = layers
        own._index = {name: index for index, name in enumerate(weights)}
        own._shapes = {name: weight.shape for name, weight in weights.items()}
        return own


def descended(step: Step, directions: Mapping[str, Tensor]) -> Tensors:
    return {name: torch.add(step.state[name], direction, alpha=-step.lr) for name, direction in directions.items()}


def check_matrix(rows: int, columns: int) -> None:
    if rows * columns > MAX_LEARNED:
        raise FewstepError(
            f"it would learn a matrix of {rows:,} × {columns:,}, and the limit is {MAX_LEARNED:,} numbers. "
            "Leave this weight out of the preconditioned patterns."
        )


def carried(name: str) -> str:
    """A key of the state that no tensor of a model can have."""
    return f".{name}"


def of_step(values: Tensor, step: int) -> Tensor:
    """Steps past those trained with reuse the last one's values."""
    return values[min(step, len(values) - 1)]


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value for each filter or output unit, shaped to multiply `like`."""
    return values.reshape(*like.shape[:1], *[1] * (like.ndim - 1))


def is_hidden_matrix(weight: Tensor, in_output_layer: bool) -> bool:
    return not in_output_layer and sum(size > 1 for size in weight.shape) >= 2
