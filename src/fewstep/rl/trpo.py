"""The outer step: trust-region policy optimisation through the inner loop."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from fewstep.errors import DivergenceError, FewstepError, check_count, check_fraction, check_positive, check_rate
from fewstep.learners.maml import MAML
from fewstep.rl.advantages import Experience
from fewstep.rl.inner import Agent
from fewstep.rl.paths import Plain
from fewstep.training.distributed.process_group import ProcessGroup

Product = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Linearized(NamedTuple):
    surrogate: Tensor
    gradient: Sequence[Tensor]
    product: Product | None  # v ↦ H v, for the KL's Hessian H


class Objective:
    """One task's surrogate and KL, as functions of the learner's parameters.

        surrogate = mean(A·π′(a)/π(a))        kl = mean KL(π ‖ π′)

    π is the adapted policy that ran the last episodes. π′ is the policy that the learner gives now, by adapting again
    on the earlier episodes.
    """

    def __init__(self, path: Plain, stored: Sequence[Experience]) -> None:
        self._path, self._actions = path, path.network.spaces.actions
        *self._before, self._after = stored

    @torch.enable_grad()
    def linearized(self, parameters: Sequence[Tensor], curved: int) -> Linearized:
        """Differentiate at the current learner, where π′ = π. The Hessian covers the first `curved` parameters.

        Where π′ = π, H = Jᵀ F J exactly, with J the Jacobian of the adapted weights and F the KL's Hessian in those.
        So no third derivative of the inner loss is taken.
        """
        adapted = self._adapted()
        at = self._path.at(adapted, self._after.observations)
        self._old = at.outputs
        surrogate, slope = self._surrogate(at.outputs), at.gradient(self._surrogate).requires_grad_()
        gradient = torch.autograd.grad(adapted, parameters, slope, create_graph=curved > 0, materialize_grads=True)
        if not curved:
            return Linearized(surrogate, gradient, None)
        fisher = at.hessian(self._kl, at_minimum=True)

        def product(vector: Sequence[Tensor]) -> Sequence[Tensor]:
            # gradient = Jᵀ slope, except for a part that a hook has replaced with a constant.
            pairs = [pair for pair in zip(gradient[:curved], vector, strict=True) if pair[0].requires_grad]
            (moved,) = torch.autograd.grad([p for p, _ in pairs], slope, [v for _, v in pairs], retain_graph=True)
            own = parameters[:curved]
            return torch.autograd.grad(adapted, own, fisher(moved), retain_graph=True, materialize_grads=True)

        return Linearized(surrogate, [part.detach() for part in gradient], product)

    @torch.no_grad()
    def measured(self) -> Tensor:
        """Return the surrogate and the KL after the learner has been changed."""
        outputs = self._path.at(self._adapted(), self._after.observations).outputs
        return torch.stack([self._surrogate(outputs), self._kl(outputs)])

    def _adapted(self) -> Tensor:
        return self._path.flat(self._path.adapt(self._before).tensors)

    def _surrogate(self, outputs: Tensor) -> Tensor:
        actions, advantages = self._after.taken[:, : self._actions.size], self._after.taken[:, -1]
        new, old = (self._actions.log_probability(each, actions) for each in (outputs, self._old))
        return (advantages * (new - old).exp()).mean()

    def _kl(self, outputs: Tensor) -> Tensor:
        return self._actions.kl(self._old, outputs).mean()


_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}


@dataclass(kw_only=True)
class Settings:
    """TRPO's settings, which `Trainer` documents."""

    batch_size: int
    curvature_tasks: int
    max_kl: float
    cg_steps: int
    damping: float
    backtracks: int
    backtrack_factor: float
    preconditioner_lr: float | None

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("curvature_tasks", 0), ("cg_steps", 1), ("backtracks", 0)):
            check_count(name, getattr(self, name), least)
        check_positive("max_kl", self.max_kl)
        check_rate("damping", self.damping)
        check_fraction("backtrack_factor", self.backtrack_factor)
        check_rate("preconditioner_lr", self.preconditioner_lr or 0)
        self.curvature_tasks = min(self.curvature_tasks or self.batch_size, self.batch_size)
        vars(self).update({name: np.asarray(value).item() for name, value in vars(self).items()})  # plain, for JSON


class TRPO:
    """TRPO's update: the natural gradient, shortened until the surrogate rises and the KL is within the limit.

    The first trial has the length at which the KL's quadratic model reaches the limit. With a `preconditioner_lr`, Adam
    proposes the preconditioner's part of the update. One search shortens both parts, so the limit holds for the whole.
    """

    def __init__(self, agent: Agent, settings: Settings, processes: ProcessGroup) -> None:
        self._settings, self._processes, self._agent, learner = settings, processes, agent, agent.learner
        self._parameters = _trainable(learner)
        self._dtypes = [weight.dtype for weight in self._parameters]
        of_model = sum(weight.requires_grad for weight in learner.model.parameters())  # they come first
        self._natural = len(self._parameters) if settings.preconditioner_lr is None else of_model
        self._sizes = [weight.numel() for weight in self._parameters]
        zeros = self._parameters[0].new_zeros(sum(self._sizes[self._natural :]))
        self.state = {"mean": zeros, "square": zeros.clone(), "step": torch.tensor(0.0)}  # Adam's

    def check_parameters(self) -> None:
        now = [(id(weight), weight.dtype) for weight in _trainable(self._agent.learner)]
        if now != list(zip(map(id, self._parameters), self._dtypes, strict=True)):
            raise FewstepError(
                "A parameter was replaced, converted, frozen or unfrozen after the Trainer was made. Make a new one."
            )

    def step(self, objectives: Mapping[int, Objective]) -> dict[str, float]:
        """Update the learner, given this process's objectives by batch index, and return the line search's results."""
        settings, start = self._settings, _flat(self._parameters)
        surrogate, gradient, curvature = self.linearized(objectives)
        natural = sum(self._sizes[: self._natural])
        direction, quadratic = conjugate_gradient(curvature, gradient[:natural], settings.cg_steps)
        del curvature  # it holds the graphs
        if not (gradient.isfinite().all() and math.isfinite(quadratic)):
            raise DivergenceError("the meta-gradient is not finite")
        length = math.sqrt(2 * settings.max_kl / quadratic) if quadratic > 0 else 0.0
        move, accepted = torch.cat([length * direction, self._adam_update(gradient[natural:])]), False
        try:
            for backtracks in range(settings.backtracks + 1):
                self._set(start + settings.backtrack_factor**backtracks * move)
                reached, kl = self.measured(objectives.values())
                if accepted := reached > surrogate and kl <= settings.max_kl:
                    break
        finally:
            if not accepted:
                self._set(start)
        return {"kl": kl if accepted else 0.0, "accepted": float(accepted), "backtracks": backtracks}

    def linearized(self, objectives: Mapping[int, Objective]) -> tuple[float, Tensor, Callable[[Tensor], Tensor]]:
        """Return the mean surrogate, its gradient, and v ↦ (H + damping)·v for the Hessian H of the mean KL."""
        settings, zero = self._settings, torch.zeros_like(_flat(self._parameters))

        def of_task(index: int) -> Linearized:
            curved = self._natural if index < settings.curvature_tasks else 0
            return objectives[index].linearized(self._parameters, curved)

        found = self._agent.path.each(of_task, objectives)
        products = [each.product for each in found if each.product]

        def curvature(vector: Tensor) -> Tensor:
            parts = self._parts(vector, self._natural)
            images = self._agent.path.each(lambda product: _flat(product(parts)), products)
            return self._total(images, vector) / settings.curvature_tasks + settings.damping * vector

        surrogate = self._total([each.surrogate for each in found], zero[0]) / settings.batch_size
        gradient = self._total([_flat(each.gradient) for each in found], zero) / settings.batch_size
        return surrogate.item(), gradient, curvature

    def measured(self, objectives: Iterable[Objective]) -> list[float]:
        """Return the mean surrogate and the mean KL over the whole batch."""
        pairs = self._agent.path.each(Objective.measured, objectives)
        return (self._total(pairs, self._parameters[0].new_zeros(2)) / self._settings.batch_size).tolist()

    def _total(self, terms: Iterable[Tensor], like: Tensor) -> Tensor:
        """Sum over the tasks of all processes."""
        return self._processes.all_reduce([sum(terms, torch.zeros_like(like))])[0]

    def _adam_update(self, gradient: Tensor) -> Tensor:
        move, (mean, square, step) = torch.zeros_like(gradient), (self.state[key] for key in ("mean", "square", "step"))
        rate = self._settings.preconditioner_lr or 0.0
        adam([move], [gradient], [mean], [square], [], [step], lr=rate, maximize=True, **_ADAM)
        return move

    def _parts(self, vector: Tensor, count: int | None = None) -> list[Tensor]:
        return [part.view_as(w) for part, w in zip(vector.split(self._sizes[:count]), self._parameters, strict=False)]

    @torch.no_grad()
    def _set(self, vector: Tensor) -> None:
        for weight, part in zip(self._parameters, self._parts(vector), strict=True):
            weight.copy_(part)


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> tuple[Tensor, float]:
    """Return x ≈ A⁻¹ b and xᵀ A x, for a positive semi-definite A that is given by its `product`."""
    x, residual, direction = torch.zeros_like(b), b, b
    squared = first = residual @ residual
    for _ in range(steps):
        if squared <= torch.finfo(b.dtype).eps ** 2 * first:
            break
        image = product(direction)
        if (curvature := direction @ image) <= 0:
            break
        x, residual = x + squared / curvature * direction, residual - squared / curvature * image
        squared, before = residual @ residual, squared
        direction = residual + squared / before * direction
    return x, (x @ (b - residual)).item()


def _trainable(learner: MAML) -> list[Tensor]:
    """Return the model's trainable parameters, and then the others: a learned inner rate and the rule's."""
    ordered = {id(weight): weight for weight in (*learner.model.parameters(), *learner.parameters())}
    return [weight for weight in ordered.values() if weight.requires_grad]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
