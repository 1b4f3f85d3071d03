"""The interface of an inner rule, its simple case the preconditioner, and helpers that rules share."""

import abc
import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.errors import FewstepError
from fewstep.rules.task import InnerTask as InnerTask
from fewstep.rules.task import Tensors as Tensors

State = Any  # tensors in nested dicts, lists and tuples

MAX_LEARNED = 2**28  # numbers in one learned matrix
SOFTPLUS_ONE = 0.5 * math.log(math.e**2 - 1)  # `softplus` of this is 1


class _Attachment(NamedTuple):
    """What a learner tells its rule. A tuple, because a rule's plain attributes are saved as its settings."""

    shapes: Mapping[str, tuple[int, ...]]
    steps: int


class InnerRule(nn.Module, abc.ABC):
    """How `MAML` changes the weights for one task. Subclass it and write `update`.

        θ₀, s₀ = init(θ, task)        θₖ₊₁, sₖ₊₁ = update(θₖ, sₖ, task, k)

    `weights` is a dict of the adapted weights by name, and `task` is an `InnerTask`. The rule's own parameters are
    meta-learned. Batching, compiling, checkpoints and evaluation need no further code. A rule keeps to these terms:

    - It returns every weight that it was given, in the same shape and type.
    - What a task carries between steps goes in the state, not on `self`. The state is tensors in nested dicts, lists or
      tuples, and keeps the keys, shapes and types that `init` gave it.
    - It makes new tensors, and changes none in place.
    - To be compiled, it does not branch on a tensor's values. Use `torch.where`.

    Attributes:
        transductive: set it to true to read `task.query_outputs`. Scores are then marked as transductive.

    Examples:
        >>> import torch, fewstep
        >>> class Momentum(fewstep.InnerRule):
        ...     def build(self, weights):
        ...         self.decay = nn.Parameter(torch.tensor(0.5))
        ...
        ...     def init(self, weights, task):
        ...         return weights, {name: torch.zeros_like(weight) for name, weight in weights.items()}
        ...
        ...     def update(self, weights, state, task, step):
        ...         velocity = {name: self.decay * state[name] + g for name, g in task.gradients(weights).items()}
        ...         return task.descend(weights, velocity), velocity
        >>> learner = fewstep.MAML(nn.Linear(1, 1), nn.functional.mse_loss, steps=50, lr=0.2, rule=Momentum())
        >>> x = torch.tensor([[-1.0], [1.0]])
        >>> round(learner.adapt(x, 3 * x)(torch.tensor([[2.0]])).item(), 3)
        6.0
    """

    transductive = False
    _attachment: _Attachment | None = None

    def acts_on(self, weight: Tensor, in_output_layer: bool) -> bool:
        """Whether the rule is given an adapted weight, when no name pattern decides. By default it is given all.

        The others take plain gradient steps.
        """
        return True

    def build(self, weights: Tensors) -> None:
        """Make the meta-learned parameters. The learner calls this once, and `training_steps` is known by then."""

    def init(self, weights: Tensors, task: InnerTask) -> tuple[Tensors, State]:
        """Return a task's weights and state before its first step. By default these are `weights` and no state."""
        return weights, {}

    @abc.abstractmethod
    def update(self, weights: Tensors, state: State, task: InnerTask, step: int) -> tuple[Tensors, State]:
        """Return the weights and the state after one step. `step` counts from 0, and may pass `training_steps`."""

    @property
    def training_steps(self) -> int:
        """The number of inner steps that the learner trains with."""
        return self._attached().steps

    @property
    def weight_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes of the weights that the rule acts on, by name."""
        return self._attached().shapes

    def attach(self, weights: Tensors, steps: int) -> Self:
        """Build the rule for a learner's weights. The learner calls this. A rule that is in use is copied first."""
        rule = self if self._attachment is None else copy.deepcopy(self)
        vars(rule)["_attachment"] = _Attachment({name: weight.shape for name, weight in weights.items()}, steps)
        rule.build({name: weight.detach().clone() for name, weight in weights.items()})
        return rule

    def _attached(self) -> _Attachment:
        if self._attachment is None:
            raise FewstepError(
                f"This {type(self).__name__} has not been built. A rule cannot be set on a learner afterwards, and "
                "learns its steps and weights only in `build`. Give it to a new learner."
            )
        return self._attachment


class Preconditioner(InnerRule):
    """The P of the inner step θ ← θ − α·P(g), written for one weight of one task.

    A subclass says what is learned for a weight (`initial`) and what is done to its gradient (`precondition`).
    The learner calls `initial` once per weight, and the results become this module's parameters. A built-in
    preconditioner refuses to learn a matrix of more than 2²⁸ numbers: leave such a layer out with `preconditioned`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self._names: list[str] = []

    @abc.abstractmethod
    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        """Return the starting values of what is learned for `weight`, under names of your choice."""

    @abc.abstractmethod
    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        """Return P(gradient), in the gradient's shape. `step` counts from 0, and may pass the number trained with."""

    def learned(self) -> dict[str, dict[str, Tensor]]:
        """Return what has been learned so far, by the name of the model's weight."""
        return {name: dict(layer.named_parameters()) for name, layer in zip(self._names, self.layers, strict=False)}

    def build(self, weights: Tensors) -> None:
        self.layers, self._names = nn.ModuleList(), list(weights)
        for name, weight in weights.items():
            try:
                values = self.initial(weight)
            except FewstepError as error:
                raise FewstepError(f"{type(self).__name__} cannot act on {name!r}: {error}") from None
            self.layers.append(nn.ParameterDict({key: nn.Parameter(value.clone()) for key, value in values.items()}))

    def update(self, weights: Tensors, state: State, task: InnerTask, step: int) -> tuple[Tensors, State]:
        learned, gradients = self.learned(), task.gradients(weights, skip_unused=True)
        directions = {n: self.precondition(g, learned[n], step) if n in learned else g for n, g in gradients.items()}
        return task.descend(weights, directions), state


def only_preconditions(rule: InnerRule | None) -> bool:
    """Whether the steps are those of fewstep's own preconditioners, which allows some short cuts.

    They ask a task for nothing but the support loss's gradients, and compute no new weight from another.
    """
    return rule is None or (
        isinstance(rule, Preconditioner)
        and rule.init.__module__.startswith("fewstep.")
        and rule.update.__module__.startswith("fewstep.")
    )


def check_matrix(rows: int, columns: int) -> None:
    """Refuse to learn a matrix that is too large. `Preconditioner.build` starts the message."""
    if rows * columns > MAX_LEARNED:
        raise FewstepError(
            f"it would learn a matrix of {rows:,} × {columns:,}, and the limit is {MAX_LEARNED:,} numbers. "
            "Leave this weight out of the preconditioned patterns."
        )


def softplus(x: Tensor) -> Tensor:
    """Return Sp(x) = ½·log(1 + e²ˣ), which keeps a learned number positive."""
    return F.softplus(x, beta=2)


def of_step(values: Tensor, step: int) -> Tensor:
    """Return the row of `values` for this step. Steps past those trained with reuse the last row."""
    return values[min(step, len(values) - 1)]


def is_hidden_matrix(weight: Tensor, in_output_layer: bool) -> bool:
    return not in_output_layer and sum(size > 1 for size in weight.shape) >= 2
