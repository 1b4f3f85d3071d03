"""Two ways to differentiate through the policy network: autograd, and kernels that are tested against it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor

from fewstep.engine.backends import on_threads
from fewstep.engine.engine import EngineChoice
from fewstep.engine.errors import CannotCompileError
from fewstep.engine.native import library, mlp
from fewstep.errors import FewstepError, check_choice
from fewstep.learners.base import Tensors
from fewstep.learners.functional import tensors_of
from fewstep.learners.maml import MAML, Gradients, TaskState
from fewstep.models.policy_network import Actors, PolicyNetwork
from fewstep.rl.advantages import Experience
from fewstep.rules.base import only_preconditions

log = logging.getLogger("fewstep")

T = TypeVar("T")

# The kernels take a layer's matrix whole, and keep a square matrix of the outputs for each row.
_MOST_UNITS = 512
_MOST_OUTPUTS = 64


class Plain:
    """Differentiates by autograd. A task's weights are named tensors in the inner loop, and one vector in `at`."""

    name = "plain"

    def __init__(self, learner: MAML, network: PolicyNetwork) -> None:
        self.learner, self.network = learner, network
        shapes = {name: weight.shape for name, weight in network.named_parameters()}
        self._shapes = dict(sorted(shapes.items(), key=lambda pair: pair[0] == "log_std"))

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Call `function` for each task, with gradients off unless it turns them on."""
        with torch.no_grad():
            return list(map(function, items))

    def actors(self, weights: Sequence[Tensors]) -> Actors:
        """The policy under each task's own weights. A standard network computes all the tasks in one pass."""
        if self.network.is_standard():
            return self.network.for_each(weights)
        run = self.learner.run_model
        return Actors(lambda x: torch.stack([run(own, rows)[0] for own, rows in zip(weights, x, strict=True)]), 1.0)

    def arranged(self, experience: Experience) -> Experience:
        """Return the experience in the layout that `step` and `at` take."""
        return experience

    def start(self) -> Tensors:
        """Return the weights before adapting."""
        # Views, so that the inner gradients pass no hook on a weight, with a graph or without.
        return {name: tensor.view_as(tensor) for name, tensor in tensors_of(self.network).items()}

    def step(self, state: TaskState, experience: Experience, number: int) -> TaskState:
        """Take an inner step. The rule's `init` comes with the first, since there are no episodes before it."""
        state = self.learner.inner_init(state.tensors, experience) if number == 0 else state
        return self.learner.inner_step(state, experience, number, self._gradients(experience))

    def adapt(self, experiences: Sequence[Experience]) -> TaskState:
        """Start again, and take one step on each of `experiences`."""
        state = TaskState(self.start())
        for number, experience in enumerate(experiences):
            state = self.step(state, experience, number)
        return state

    def _gradients(self, experience: Experience) -> Gradients | None:
        """Return a faster way than autograd to take the inner gradients, if there is one."""
        return None

    def at(self, weights: Tensor, x: Tensor) -> "_PlainPass | mlp.Pass":
        buffers: Tensors = dict(self.network.named_buffers())
        return _PlainPass(lambda vector: self.learner.run_model(buffers | self._named(vector), x)[0], weights)

    def flat(self, weights: Tensors) -> Tensor:
        return torch.cat([weights[name].reshape(-1) for name in self._shapes])

    def _named(self, vector: Tensor) -> Tensors:
        parts = vector.split([shape.numel() for shape in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}


class _PlainPass:
    def __init__(self, network: Callable[[Tensor], Tensor], weights: Tensor) -> None:
        self._weights = weights.detach().requires_grad_()
        self._outputs = network(self._weights)
        self.outputs = self._outputs.detach()

    def gradient(self, function: mlp.OfOutputs) -> Tensor:
        return torch.autograd.grad(function(self._outputs), self._weights, retain_graph=True)[0]

    def hessian(self, function: mlp.OfOutputs, at_minimum: bool = False) -> Callable[[Tensor], Tensor]:
        (slope,) = torch.autograd.grad(function(self._outputs), self._weights, create_graph=True)
        return lambda direction: torch.autograd.grad(slope, self._weights, direction, retain_graph=True)[0]


class Compiled(Plain):
    """Differentiates by native kernels. They release Python's lock, so each thread can take its own tasks."""

    name = "compiled"

    def __init__(self, learner: MAML, network: PolicyNetwork) -> None:
        super().__init__(learner, network)
        if cause := obstacle(learner, network):
            raise CannotCompileError(cause)
        inputs, units = network.spaces.observations, network.spaces.actions.units
        self._shape = mlp.Shape(inputs, network.width, network.depth, units, 0 if network.log_std is None else units)
        if max(inputs, network.width) > _MOST_UNITS or units + self._shape.extras > _MOST_OUTPUTS:
            raise CannotCompileError(f"the kernels take up to {_MOST_UNITS} units a layer, and {_MOST_OUTPUTS} outputs")
        library.load("mlp", next(network.parameters()).dtype)

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        # A user's rule may keep state or have hooks, and then sees the tasks in the plain path's order.
        return list(on_threads(function, items, 1 if has_user_rule(self.learner) else torch.get_num_threads()))

    def arranged(self, experience: Experience) -> Experience:
        experience = Experience(self.network.normalized(experience.observations), experience.taken)
        order = mlp.order(experience.observations)
        x, taken = (tensor.index_select(0, order) for tensor in experience)
        return Experience(x, taken.T.contiguous().T)  # laid out as the kernels' outputs are

    def _gradients(self, experience: Experience) -> Gradients:
        (x, taken), second_order = experience, torch.is_grad_enabled() and not self.learner.first_order

        def gradients(tensors: Tensors, names: Sequence[str]) -> Tensors:
            with torch.set_grad_enabled(second_order):
                flat = mlp.gradient(self._shape, self.flat(tensors), x, lambda y: self.learner.loss(y, taken))
                return {name: gradient for name, gradient in self._named(flat).items() if name in names}

        return gradients

    def at(self, weights: Tensor, x: Tensor) -> mlp.Pass:
        return mlp.Pass(self._shape, weights, x)


def has_user_rule(learner: MAML) -> bool:
    modules = [] if learner.rule is None else learner.rule.modules()
    return not all(type(module).__module__.startswith(("fewstep.", "torch.")) for module in modules)


def obstacle(learner: MAML, network: PolicyNetwork) -> str | None:
    """Return why the kernels cannot be used, or None. They know one network, and losses that sum over rows."""
    if not only_preconditions(learner.rule):
        return "the inner rule is more than a preconditioner"
    if not network.is_standard() or any(weight._backward_hooks for weight in network.parameters()):  # noqa: SLF001
        return "the network has layers, hooks or a forward of its own"
    losses = ("loss", "ratio_loss", "log_loss")
    if any(getattr(type(network), name) is not getattr(PolicyNetwork, name) for name in losses):
        return "the network has a loss of its own"
    return None


def path_for(learner: MAML, network: PolicyNetwork, engine: EngineChoice) -> Plain:
    check_choice("engine", engine, get_args(EngineChoice))
    if engine != "plain":
        try:
            return Compiled(learner, network)
        except CannotCompileError as error:
            if engine == "compiled":
                raise FewstepError(f"The compiled path cannot be taken: {error}. Use the engine auto.") from None
            log.info("Taking the plain path: %s.", error)
    return Plain(learner, network)
