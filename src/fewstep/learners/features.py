"""Taking the features out of an unchanged model."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fewstep.data.episode import Inputs, count_examples
from fewstep.errors import FewstepError
from fewstep.learners.calling import call_model, is_hugging_face_output
from fewstep.models.class_probabilities import with_class_probabilities

Forward = Callable[[nn.Module, Inputs], Tensor]


@dataclass(frozen=True)
class Extractor:
    """Runs a model and returns its features, of shape (examples, features).

    Attributes:
        layers: the features are the input of the last of these modules to run. With none, they are the model's output.
        class_probabilities: a call appends the probabilities that the model gives its own classes.
    """

    layers: tuple[str, ...] = ()
    class_probabilities: bool = False

    def __call__(self, model: nn.Module, x: Inputs) -> Tensor:
        features, output = self.with_output(model, x)
        if not self.class_probabilities:
            return features
        if not isinstance(output, Tensor) or output.ndim != 2:
            raise FewstepError("With class_probabilities, the model must return logits of shape (examples, classes).")
        return with_class_probabilities(features, output)

    def with_output(self, model: nn.Module, x: Inputs) -> tuple[Tensor, Tensor]:
        """Return the features and the model's output."""
        seen: list[Tensor] = []

        def remember(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen[:] = inputs[:1]

        with contextlib.ExitStack() as hooks:
            for name in self.layers:
                hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(remember))
            output = call_model(model, x)
        if self.layers and not seen:
            raise FewstepError(
                "The features are what enters the model's output layer, but the model never called that layer. "
                "End it in a module such as nn.Linear, called as layer(features)."
            )
        features, count = seen[0] if self.layers else _pooled(output), count_examples(x)
        if not isinstance(features, Tensor) or features.shape[:1] != (count,):
            raise FewstepError("The model's features must be one tensor, with the examples along its first dimension.")
        return features.reshape(count, -1), output


def _pooled(output: Any) -> Any:
    """Pick the tensor that has one vector for each example from a Hugging Face output. Other outputs are unchanged."""
    if not is_hugging_face_output(output):
        return output
    if "pooler_output" in output:
        return output["pooler_output"]
    if "last_hidden_state" in output and output["last_hidden_state"].ndim == 2:
        return output["last_hidden_state"]
    raise FewstepError(
        f"The model returns {', '.join(output)} and no pooler_output, so its features could be pooled in several ways. "
        "Wrap it in a module that returns one vector for each example, such as output.last_hidden_state[:, 0]."
    )
