"""The outer update: average the tasks' meta-gradients, clip, and take a step of Adam or SGD."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fewstep.engine.eager import trainable
from fewstep.errors import DivergenceError, FewstepError, check_choice, check_rate
from fewstep.learners.base import Learner, Optimizer
from fewstep.rules.base import Preconditioner


@dataclass(frozen=True)
class OuterSettings:
    optimizer: Optimizer
    lr: float
    preconditioner_lr: float
    clip: float | None
    momentum: float
    weight_decay: float

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, get_args(Optimizer))
        if self.clip is not None and not self.clip > 0:
            raise FewstepError(f"clip must be above 0, or None for no clipping, not {self.clip!r}.")
        for name in ("lr", "preconditioner_lr", "momentum", "weight_decay"):
            check_rate(name, getattr(self, name))
        if self.momentum >= 1:
            raise FewstepError(f"momentum must be below 1, not {self.momentum!r}.")
        for name, value in vars(self).items():
            object.__setattr__(self, name, value if value is None or name == "optimizer" else float(value))


class OuterOptimizer:
    """Adam or Nesterov's SGD, with one rate for the model and one for the preconditioner. Only the model decays.

    It calls PyTorch's functional optimisers, as `torch.optim` does, without the bookkeeping that would be a fifth of
    a compiled step on a small model.
    """

    def __init__(self, learner: Learner, settings: OuterSettings) -> None:
        self.settings = settings
        self._learner = learner
        self._weights: list[Tensor] = []
        self._state: dict[str, list[Tensor]] = {}
        self._take_weights()

    def follow(self, may_change: bool) -> None:
        """Take up the parameters of a layer that was replaced. The others keep their moments."""
        if any(weight.requires_grad == frozen for weight, frozen in self._frozen):
            raise FewstepError("A parameter was frozen or unfrozen after the Trainer was made. Make a new Trainer.")
        if list(map(_key, trainable(self._learner))) != self._keys:
            if not may_change:
                raise FewstepError("A layer was replaced after the Trainer was made. Make a new one in every process.")
            self._take_weights()

    def _take_weights(self) -> None:
        learner, settings = self._learner, self.settings
        known = {key: place for place, key in enumerate(self._keys)} if self._weights else {}
        self._weights = list(trainable(learner))
        if not self._weights:
            raise FewstepError("The learner has nothing to train: all of its parameters are frozen.")
        self._keys: list[Hashable] = list(map(_key, self._weights))
        self._names = [name for name, weight in learner.named_parameters() if weight.requires_grad]
        self._frozen = [(weight, not weight.requires_grad) for weight in learner.parameters()]
        self._gradients = [torch.zeros_like(weight) for weight in self._weights]
        moments = ("exp_avg", "exp_avg_sq") if settings.optimizer == "adam" else ("momentum",)
        state = {moment: [torch.zeros_like(weight) for weight in self._weights] for moment in moments}
        if settings.optimizer == "adam":
            state["step"] = [torch.zeros((), dtype=torch.float32, device=w.device) for w in self._weights]
        for moment, old in self._state.items():
            state[moment] = [
                old[known[k]] if k in known else new for k, new in zip(self._keys, state[moment], strict=True)
            ]
        self._state = state
        of_model = {id(weight) for weight in learner.model.parameters()}
        self._decaying = [
            i for i, weight in enumerate(self._weights) if settings.weight_decay and id(weight) in of_model
        ]
        self._fused = all(w.device.type in ("cpu", "cuda") and w.is_floating_point() for w in self._weights)
        # Fused optimisers can skip an update on the device's own verdict, so a card need not be waited for first.
        self._checks_last = self._fused and self._weights[0].is_cuda

        of_preconditioner = {id(w) for m in learner.modules() if isinstance(m, Preconditioner) for w in m.parameters()}
        columns = [self._weights, self._gradients, *self._state.values()]
        self._groups = []
        for rate, wanted in ((settings.lr, False), (settings.preconditioner_lr, True)):
            members = [i for i, weight in enumerate(self._weights) if (id(weight) in of_preconditioner) == wanted]
            if members:
                self._groups.append((rate, [[column[i] for i in members] for column in columns]))

    def step(self, results: Iterable[Sequence[Tensor]], tasks: int, factor: float) -> float:
        """Update from sums of [loss, *gradients] over `tasks` tasks, and return the mean loss.

        If anything is not finite, nothing changes. The device is read from once.
        """
        losses: list[Tensor] = []
        for loss, *gradients in results:
            with torch.no_grad():
                (torch._foreach_add_ if losses else torch._foreach_copy_)(self._gradients, gradients)
            losses.append(loss)
        with torch.no_grad():
            measured = torch.stack([*torch._foreach_norm(self._gradients), *losses])
            if self._checks_last:
                self._update_unread(measured, tasks, factor)
                return self._read(measured, tasks)[0]
            mean_loss, norm = self._read(measured, tasks)
            shrink = clip / norm if (clip := self.settings.clip) is not None and norm > clip else 1.0
            torch._foreach_mul_(self._gradients, shrink / tasks)
            self._update(factor)
        return mean_loss

    def _read(self, measured: Tensor, tasks: int) -> tuple[float, float]:
        """From each gradient's norm and then the losses: the mean loss and its gradient's norm, if both are finite."""
        values = measured.tolist()
        norms = values[: len(self._weights)]
        mean_loss, norm = sum(values[len(norms) :]) / tasks, math.hypot(*norms) / tasks
        if not math.isfinite(mean_loss):
            raise DivergenceError(f"the query loss is {mean_loss}")
        if not math.isfinite(norm):
            name = next(name for name, size in zip(self._names, norms, strict=True) if not math.isfinite(size))
            raise DivergenceError(f"the meta-gradient of {name} is not finite")
        return mean_loss, norm

    def _update_unread(self, measured: Tensor, tasks: int, factor: float) -> None:
        if self.settings.clip is None:
            torch._foreach_mul_(self._gradients, 1 / tasks)
        else:
            norm = measured[: len(self._weights)].double().norm() / tasks
            torch._foreach_mul_(self._gradients, ((self.settings.clip / norm).clamp_max(1) / tasks).to(measured.dtype))
        self._update(factor, skip=measured.isfinite().all().logical_not().float())

    def _update(self, factor: float, skip: Tensor | None = None) -> None:
        for index in self._decaying:
            self._gradients[index].add_(self._weights[index], alpha=self.settings.weight_decay)
        for rate, columns in self._groups:
            (self._adam if self.settings.optimizer == "adam" else self._sgd)(rate * factor, skip, *columns)

    def _adam(self, rate: float, skip: Tensor | None, *columns: list[Tensor]) -> None:
        weights, gradients, first, second, steps = columns
        adam(
            *(weights, gradients, first, second, [], steps),
            fused=self._fused,
            found_inf=skip,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def _sgd(self, rate: float, skip: Tensor | None, *columns: list[Tensor]) -> None:
        weights, gradients, velocities = columns
        momentum = self.settings.momentum
        sgd(
            weights,
            gradients,
            [*velocities],
            foreach=skip is None,
            fused=skip is not None,
            found_inf=skip,
            weight_decay=0.0,
            momentum=momentum,
            lr=rate,
            dampening=0.0,
            nesterov=momentum > 0,
            maximize=False,
        )

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{moment}": tensor
            for moment, tensors in self._state.items()
            for name, tensor in zip(self._names, tensors, strict=True)
        }

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        if own.keys() != saved.keys():
            raise FewstepError(
                "The checkpoint was trained with other parameters frozen, or another optimizer. "
                "Use the same, or choose another folder."
            )
        for key, tensor in own.items():
            tensor.copy_(saved[key])


def _key(weight: Tensor) -> Hashable:
    return id(weight), weight.shape, weight.dtype, weight.device
