"""Heads that have been fitted to a task."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from fewstep.errors import FewstepError


class Output(NamedTuple):
    """What a fitted head gives for a batch of features.

    Attributes:
        values: logits (examples, classes), or predictions of real-valued targets.
        variance: of each of the values, if the head knows it.
        novelty: (examples,), higher where an example is less like the support set, if the head measures it.
    """

    values: Tensor
    variance: Tensor | None = None
    novelty: Tensor | None = None


class FittedHead(nn.Module, abc.ABC):
    """What `Head.fit` returns: a module from features (examples, features) to an `Output`.

    A model's file holds a fitted head as its `name`, its `to_record()` and its `state_dict()`. By default the last two
    are passed back to the constructor as keywords. The class must be listed in `heads.choices.FITTED_HEADS`.
    """

    name: ClassVar[str]

    @abc.abstractmethod
    def forward(self, features: Tensor) -> Output: ...

    def interval(self, features: Tensor, probability: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return a lower bound, the values, and an upper bound, if the head knows its uncertainty."""
        raise FewstepError(f"The head {self.name} gives no interval.")

    def to_record(self) -> dict[str, Any]:
        """Return the settings that are not tensors, as JSON values."""
        return {}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        return cls(**record, **tensors)


class LinearMap(NamedTuple):
    """(examples, features) → (examples, *bias.shape). It is plain tensors, so an inner loop can trace and update it."""

    weight: Tensor  # (features, outputs)
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        flat = features.reshape(features.shape[0], -1)  # `len` would fix an exported graph's batch size
        if flat.shape[1] != len(self.weight):
            raise FewstepError(f"The head was fitted to {len(self.weight)} features, and these have {flat.shape[1]}.")
        return (flat.to(self.weight.dtype) @ self.weight).view(flat.shape[0], *self.bias.shape) + self.bias


class FittedLinear(FittedHead):
    """A `LinearMap` as a module. Gradients flow through `weight` and `bias` to whatever they were fitted to."""

    name = "linear"
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, features: Tensor) -> Output:
        return Output(LinearMap(self.weight, self.bias)(features))
