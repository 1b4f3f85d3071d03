"""Taking the features out of an unchanged model."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from fewstep.errors import FewstepError

Forward = Callable[[nn.Module, Tensor], Tensor]


@dataclass(frozen=True)
class Extractor:
    """(model, examples) → (examples, features): what enters the last of `layers` to run, or with none the output."""

    layers: tuple[str, ...] = ()

    def __call__(self, model: nn.Module, x: Tensor) -> Tensor:
        return self.with_output(model, x)[0]

    def with_output(self, model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []

        def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen[:] = inputs[:1]

        with contextlib.ExitStack() as hooks:
            for name in self.layers:
                hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(note))
            output = model(x)
        return _flat(seen if self.layers else [output], x), output


def _flat(seen: list[Tensor], x: Tensor) -> Tensor:
    if not seen:
        raise FewstepError(
            "The features are what enters the model's output layer, but the model never called that layer. "
            "End it in a module such as nn.Linear, called as layer(features)."
        )
    if not isinstance(seen[0], Tensor) or seen[0].shape[:1] != x.shape[:1]:
        raise FewstepError("The model's features must be one tensor, with the examples along its first dimension.")
    return seen[0].reshape(len(x), -1)
