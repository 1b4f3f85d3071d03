"""Taking the features out of an unchanged model."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from fewstep.errors import FewstepError

Forward = Callable[[nn.Module, Tensor], Tensor]


class _ReachedError(Exception):
    """Ends a forward pass early."""


@dataclass(frozen=True)
class Extractor:
    """(model, examples) → (examples, features): what enters the module `layer`, or with None the model's output."""

    layer: str | None = None

    def __call__(self, model: nn.Module, x: Tensor) -> Tensor:
        if self.layer is None:
            return _flat([model(x)], x)
        with self._watching(model, stop=True) as seen, contextlib.suppress(_ReachedError):
            model(x)
        return _flat(seen, x)

    def with_output(self, model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        with self._watching(model, stop=False) as seen:
            output = model(x)
        return _flat(seen, x), output

    @contextlib.contextmanager
    def _watching(self, model: nn.Module, stop: bool) -> Iterator[list[Tensor]]:
        seen: list[Tensor] = []

        def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen.extend(inputs[:1])
            if stop:
                raise _ReachedError

        with model.get_submodule(self.layer or "").register_forward_pre_hook(note):
            yield seen


def _flat(seen: list[Tensor], x: Tensor) -> Tensor:
    if not seen:
        raise FewstepError(
            "The features are what enters the model's output layer, but the model never called that layer. "
            "End it in a module such as nn.Linear, called as layer(features)."
        )
    if not isinstance(seen[0], Tensor) or seen[0].shape[:1] != x.shape[:1]:
        raise FewstepError("The model's features must be one tensor, with the examples along its first dimension.")
    return seen[0].reshape(len(x), -1)
