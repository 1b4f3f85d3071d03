"""The outer update: average the tasks' meta-gradients, clip them, and take an optimiser's step."""

import abc
import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fewstep.engine.eager import trainable
from fewstep.engine.native.adam import BETAS, EPSILON, NativeAdam
from fewstep.errors import DivergenceError, FewstepError, check_rate, option
from fewstep.learners.base import Learner
from fewstep.rules.base import InnerRule


@dataclasses.dataclass(frozen=True)
class OptimizerOptions:
    """The trainer's arguments of the same names. None leaves the choice to the optimiser."""

    lr: float | None
    preconditioner_lr: float | None
    momentum: float | None
    weight_decay: float | None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            check_rate(name, value)
            object.__setattr__(self, name, float(value))
        if self.momentum is not None and self.momentum >= 1:
            raise FewstepError(f"momentum must be below 1, not {self.momentum!r}.")

    def given(self) -> dict[str, float]:
        """The options that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}


def rule_parameter_ids(learner: Learner) -> set[int]:
    """The ids of the parameters that `preconditioner_lr` applies to: the inner rule's, and a learned inner rate."""
    rules = (module for module in learner.modules() if isinstance(module, InnerRule))
    inner_lr = [weight for name, weight in learner.named_parameters(recurse=False) if name == "lr"]
    return {id(weight) for rule in rules for weight in rule.parameters()} | set(map(id, inner_lr))


class OuterOptimizer(abc.ABC):
    """Averages, measures and clips the meta-gradient. A subclass applies it.

    Attributes:
        clip: the largest norm of the meta-gradient, or None.
        settings: what a checkpoint must have been made with, as JSON values.
        norms: for each trainable parameter, the norm of its last gradient summed over the tasks, before clipping.
        may_be_native: whether the update may use a native kernel, which rounds differently.
    """

    settings: dict[str, object]
    may_be_native = False

    def __init__(self, learner: Learner, clip: float | None) -> None:
        if clip is not None and not clip > 0:
            raise FewstepError(f"clip must be above 0, or None for no clipping, not {clip!r}.")
        self.clip = None if clip is None else float(clip)
        self._learner = learner
        self._find_parameters()

    def _find_parameters(self) -> None:
        self._weights: list[Tensor] = list(trainable(self._learner))
        if not self._weights:
            raise FewstepError("The learner has nothing to train: all of its parameters are frozen.")
        self.names = [name for name, weight in self._learner.named_parameters() if weight.requires_grad]
        self.norms: list[float] = []
        self._keys = list(map(_key, self._weights))
        self._frozen = [(weight, not weight.requires_grad) for weight in self._learner.parameters()]
        self._gradients = [torch.zeros_like(weight) for weight in self._weights]

    def refresh(self, may_change: bool) -> None:
        """Look for layers that were replaced, and train their new parameters where that is possible."""
        if any(weight.requires_grad == frozen for weight, frozen in self._frozen):
            raise FewstepError("A parameter was frozen or unfrozen after the Trainer was made. Make a new Trainer.")
        if list(map(_key, trainable(self._learner))) != self._keys:
            if not may_change:
                raise FewstepError("A layer was replaced after the Trainer was made. Make a new one in every process.")
            self._on_parameters_replaced()

    def step(self, results: Iterable[Sequence[Tensor]], tasks: int, factor: float) -> float:
        """Update from sums of [loss, *gradients] over `tasks` tasks, and return the mean loss.

        `factor` multiplies the learning rates. If anything is not finite, nothing changes.
        """
        losses: list[Tensor] = []
        for loss, *gradients in results:
            with torch.no_grad():
                (torch._foreach_add_ if losses else torch._foreach_copy_)(self._gradients, gradients)
            losses.append(loss)
        return self._clip_and_update(losses, tasks, factor)

    @torch.no_grad()
    def _clip_and_update(self, losses: list[Tensor], tasks: int, factor: float) -> float:
        mean_loss, scale = self._read(self._measured(losses).tolist(), tasks)
        torch._foreach_mul_(self._gradients, scale)
        self._update(factor)
        return mean_loss

    def _measured(self, losses: list[Tensor]) -> Tensor:
        """Each gradient's norm and then the losses, in one tensor, so that the device is read only once."""
        return torch.stack([*torch._foreach_norm(self._gradients), *losses])  # noqa: SLF001

    def _read(self, values: list[float], tasks: int) -> tuple[float, float]:
        """Return the mean loss and the factor that averages and clips its gradient, if all is finite."""
        self.norms = norms = values[: len(self._weights)]
        mean_loss, norm = sum(values[len(norms) :]) / tasks, math.hypot(*norms) / tasks
        if not math.isfinite(mean_loss):
            raise DivergenceError(f"the query loss is {mean_loss}")
        if not math.isfinite(norm):
            name = next(name for name, size in zip(self.names, norms, strict=True) if not math.isfinite(size))
            raise DivergenceError(f"the meta-gradient of {name} is not finite")
        return mean_loss, (self.clip / norm if self.clip is not None and norm > self.clip else 1.0) / tasks

    @abc.abstractmethod
    def _update(self, factor: float) -> None:
        """Apply the clipped mean gradient."""

    @abc.abstractmethod
    def _on_parameters_replaced(self) -> None:
        """Called when the learner has other parameter objects than before."""

    @abc.abstractmethod
    def save(self) -> tuple[dict[str, Tensor], Any]:
        """Return the optimiser's state as tensors and a JSON value."""

    @abc.abstractmethod
    def load(self, tensors: Mapping[str, Tensor], record: Any) -> None:
        """Restore what `save` returned."""

    def _check_same_parameters(self, same: bool) -> None:
        if not same:
            raise FewstepError(
                "The checkpoint was trained with other parameters frozen, or another optimizer. "
                f"Use the same, or choose another folder for {option('out')}."
            )


class BuiltInOptimizer(OuterOptimizer):
    """Adam or Nesterov's SGD, with one learning rate for the model and one for its rule. Only the model decays.

    It calls PyTorch's functional optimisers directly, because the bookkeeping of `torch.optim` would be a fifth of a
    compiled step on a small model.
    """

    def __init__(self, learner: Learner, clip: float | None, name: str, options: Mapping[str, float]) -> None:
        self._is_adam = name == "adam"
        self._rates = options["lr"], options["preconditioner_lr"]
        self._momentum, self._weight_decay = options["momentum"], options["weight_decay"]
        super().__init__(learner, clip)
        self.settings = {"scheduler": None, "optimizer": name, **options}
        self._state: dict[str, list[Tensor]] = {}
        self._allocate({})

    def _on_parameters_replaced(self) -> None:
        known = {key: index for index, key in enumerate(self._keys)}
        self._find_parameters()
        self._allocate(known)

    def _allocate(self, known: Mapping[Hashable, int]) -> None:
        """Make the moments and the groups. `known` gives the old index of each parameter that keeps its moments."""
        weights = self._weights
        moments = ("exp_avg", "exp_avg_sq") if self._is_adam else ("momentum",)
        state = {moment: [torch.zeros_like(weight) for weight in weights] for moment in moments}
        if self._is_adam:
            state["step"] = [torch.zeros((), dtype=torch.float32, device=weight.device) for weight in weights]
        for moment, old in self._state.items():
            state[moment] = [
                old[known[k]] if k in known else new for k, new in zip(self._keys, state[moment], strict=True)
            ]
        self._state = state
        self._native: NativeAdam | None = None
        of_model = {id(weight) for weight in self._learner.model.parameters()}
        self._decaying = [i for i, weight in enumerate(weights) if self._weight_decay and id(weight) in of_model]
        self._fused = all(w.device.type in ("cpu", "cuda") and w.is_floating_point() for w in weights)
        # A fused optimiser can skip a bad update on the device, so the CPU need not wait for the GPU first.
        self._checks_last = self._fused and weights[0].is_cuda

        of_rule, columns = rule_parameter_ids(self._learner), [weights, self._gradients, *state.values()]
        self._groups = []
        for rate, in_rule in zip(self._rates, (False, True), strict=True):
            if members := [i for i, weight in enumerate(weights) if (id(weight) in of_rule) == in_rule]:
                self._groups.append((rate, [[column[i] for i in members] for column in columns]))

    def _clip_and_update(self, losses: list[Tensor], tasks: int, factor: float) -> float:
        if self.may_be_native and self._is_adam and (native := self._native_adam()).applies:
            mean_loss, scale = self._read([*native.norms(), *map(Tensor.item, losses)], tasks)
            native.update(scale, self._rates[0] * factor, self._rates[1] * factor, self._weight_decay)
            return mean_loss
        return (self._update_unless_diverged if self._checks_last else super()._clip_and_update)(losses, tasks, factor)

    def _native_adam(self) -> NativeAdam:
        if self._native is None or not self._native.is_current():
            of_rule = rule_parameter_ids(self._learner)
            in_rule = [index for index, weight in enumerate(self._weights) if id(weight) in of_rule]
            self._native = NativeAdam([self._weights, self._gradients, *self._state.values()], in_rule, self._decaying)
        return self._native

    @torch.no_grad()
    def _update_unless_diverged(self, losses: list[Tensor], tasks: int, factor: float) -> float:
        measured = self._measured(losses)
        scale: Any = 1 / tasks
        if self.clip is not None:
            norm = measured[: len(self._weights)].double().norm() / tasks
            scale = ((self.clip / norm).clamp_max(1) / tasks).to(measured.dtype)
        torch._foreach_mul_(self._gradients, scale)
        self._update(factor, skip=measured.isfinite().all().logical_not().float())
        return self._read(measured.tolist(), tasks)[0]

    def _update(self, factor: float, skip: Tensor | None = None) -> None:
        for index in self._decaying:
            self._gradients[index].add_(self._weights[index], alpha=self._weight_decay)
        for rate, columns in self._groups:
            (self._adam if self._is_adam else self._sgd)(rate * factor, skip, *columns)

    def _adam(self, rate: float, skip: Tensor | None, *columns: list[Tensor]) -> None:
        weights, gradients, first, second, steps = columns
        adam(
            *(weights, gradients, first, second, [], steps),
            fused=self._fused,
            found_inf=skip,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=rate,
            weight_decay=0.0,
            eps=EPSILON,
            maximize=False,
        )

    def _sgd(self, rate: float, skip: Tensor | None, *columns: list[Tensor]) -> None:
        weights, gradients, velocities = columns
        sgd(
            weights,
            gradients,
            [*velocities],
            foreach=skip is None,
            fused=skip is not None,
            found_inf=skip,
            weight_decay=0.0,
            momentum=self._momentum,
            lr=rate,
            dampening=0.0,
            nesterov=self._momentum > 0,
            maximize=False,
        )

    def save(self) -> tuple[dict[str, Tensor], None]:
        return {
            f"{name}/{moment}": tensor
            for moment, tensors in self._state.items()
            for name, tensor in zip(self.names, tensors, strict=True)
        }, None

    def load(self, tensors: Mapping[str, Tensor], record: Any) -> None:
        own = self.save()[0]
        self._check_same_parameters(own.keys() == tensors.keys())
        for key, tensor in own.items():
            tensor.copy_(tensors[key])


def _key(weight: Tensor) -> Hashable:
    return id(weight), weight.shape, weight.dtype, weight.device
