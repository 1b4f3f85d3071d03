"""The view that an inner rule has of one task."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewstep.errors import FewstepError

Tensors = dict[str, Tensor]


class TaskFunctions(NamedTuple):
    """How a learner computes on one task. Each function takes all of the model's tensors."""

    outputs: Callable[[Tensors], Any]
    loss: Callable[[Tensors, Any], Tensor]  # given the outputs, or None to compute them
    query_outputs: Callable[[Tensors], Any] | None = None
    gradients: Callable[[Tensors, Sequence[str]], Tensors] | None = None  # replaces autograd for the support loss


class InnerTask:
    """One task's support set, as an `InnerRule` sees it during one call. The learner makes it.

    The methods take `weights` by name. A weight that is left out keeps the value that it had when the call began.
    Each of `outputs`, `loss` and `gradients` runs the model once.

    Attributes:
        lr: the learner's inner rate. It is a float, or a tensor with one number if the rate is learned.
        targets: the support set's labels or values.
    """

    def __init__(
        self,
        lr: float | Tensor,
        targets: Tensor,
        tensors: Tensors,
        functions: TaskFunctions,
        *,
        other_weights: Sequence[str],  # those that adapt without the rule
        first_order: bool,
        independent: bool,  # no weight is computed from another one's present value
    ) -> None:
        self.lr, self.targets = lr, targets
        self._tensors, self._functions, self._other_weights = tensors, functions, other_weights
        self._first_order, self._independent = first_order, independent
        self._training = torch.is_grad_enabled()
        self._other_gradients: Tensors | None = None

    def outputs(self, weights: Mapping[str, Tensor]) -> Any:
        """Return the model's outputs for the support set."""
        return self._functions.outputs(self._with(weights))

    def query_outputs(self, weights: Mapping[str, Tensor]) -> Any:
        """Return the model's outputs for the queries, to a rule whose `transductive` is true. Their labels stay hidden.

        `adapt` and reinforcement learning have no queries, so the support set's inputs stand in for them there.
        """
        if self._functions.query_outputs is None:
            raise FewstepError("Only a transductive rule may read the queries. Set `transductive = True` on the rule.")
        return self._functions.query_outputs(self._with(weights))

    def loss(self, weights: Mapping[str, Tensor], outputs: Any = None) -> Tensor:
        """Return the learner's loss on the support set. Pass `outputs(weights)`, if you have them, to save a pass."""
        return self._functions.loss(self._with(weights), outputs)

    def gradients(
        self,
        weights: Mapping[str, Tensor],
        loss: Callable[[Tensors], Tensor] | None = None,
        *,
        skip_unused: bool = False,
    ) -> Tensors:
        """Return the gradient of a loss for each of `weights`.

        The meta-gradient flows through the result. If the learner is first order, it flows only to what `loss` uses
        besides the model's weights, such as the parameters of a learned loss.

        Args:
            weights: where to take the gradient, and for which weights.
            loss: a function from such weights to one number. By default it is `task.loss`.
            skip_unused: leave out the weights that the loss does not depend on, and keep sparse gradients sparse.
                Otherwise every weight gets a dense gradient, which is zero if it is unused.
        """
        tensors, names = self._with(weights), list(weights)
        if loss is None and self._other_gradients is None and all(weights[n] is self._tensors[n] for n in names):
            found = self._differentiate(tensors, [*names, *self._other_weights])  # one pass serves `plain_step` too
            self._other_gradients = {name: found.pop(name) for name in self._other_weights if name in found}
        else:
            found = self._differentiate(tensors, names, loss)
        if skip_unused:
            return found
        return {name: _dense(found[name]) if name in found else torch.zeros_like(weights[name]) for name in names}

    def descend(self, weights: Mapping[str, Tensor], directions: Mapping[str, Tensor]) -> Tensors:
        """Return new weights θ − lr·d. A weight with no direction d is unchanged."""
        if isinstance(self.lr, Tensor):
            return {**weights, **{name: weights[name] - self.lr * d for name, d in directions.items()}}
        return {**weights, **{name: torch.add(weights[name], d, alpha=-self.lr) for name, d in directions.items()}}

    def plain_step(self) -> Tensors:
        """Return all the model's tensors after a gradient step on the adapted weights that the rule does not act on.

        The learner calls this. A rule need not.
        """
        if self._other_gradients is None:
            self._other_gradients = self._differentiate(self._tensors, self._other_weights)
        return self.descend(self._tensors, self._other_gradients)

    def _with(self, weights: Mapping[str, Tensor]) -> Tensors:
        if len(tensors := {**self._tensors, **weights}) != len(self._tensors):
            unknown = next(name for name in weights if name not in self._tensors)
            raise FewstepError(f"The model has no weight {unknown!r}. Give the task weights under their own names.")
        return tensors

    def _differentiate(
        self, tensors: Tensors, names: Sequence[str], loss: Callable[[Tensors], Tensor] | None = None
    ) -> Tensors:
        if not names:
            return {}
        if loss is None and self._functions.gradients is not None:
            return self._functions.gradients(tensors, names)
        if loss is not None and self._first_order:
            tensors = {name: tensor.detach() if tensor.requires_grad else tensor for name, tensor in tensors.items()}
        with torch.enable_grad():
            weights = {name: self._variable(tensors[name]) for name in names}
            value = self._functions.loss(tensors | weights, None) if loss is None else self._at(tensors, weights, loss)
            if not value.requires_grad:
                return {}
            found = torch.autograd.grad(
                value,
                list(weights.values()),
                create_graph=self._training and (loss is not None or not self._first_order),
                retain_graph=self._training or loss is not None,
                allow_unused=True,
            )
        return {name: gradient for name, gradient in zip(names, found, strict=True) if gradient is not None}

    def _variable(self, weight: Tensor) -> Tensor:
        """Make a weight ready to differentiate. A view keeps autograd from following it into the other weights."""
        if not (self._training and weight.requires_grad):
            return weight.detach().requires_grad_()
        return weight if self._independent else weight.view_as(weight)

    def _at(self, tensors: Tensors, weights: Tensors, loss: Callable[[Tensors], Tensor]) -> Tensor:
        """Call a rule's own loss, with `tensors` as the values of the weights that it leaves out."""
        before = self._tensors, self._training, self._first_order
        self._tensors, self._training, self._first_order = tensors, True, False  # the loss may use gradients itself
        try:
            value = loss(dict(weights))
        finally:
            self._tensors, self._training, self._first_order = before
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise FewstepError("The loss given to task.gradients must map the weights to a tensor with one number.")
        return value


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
