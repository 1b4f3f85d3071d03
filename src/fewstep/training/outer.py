"""The outer update: average the tasks' meta-gradients, clip, and take an Adam step."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from fewstep.engine.plain import trainable
from fewstep.errors import DivergenceError, FewstepError
from fewstep.learners.base import Learner
from fewstep.preconditioners.base import Preconditioner

_MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class OuterOptimizer:
    """Adam with one rate for the model and one for the preconditioner.

    It calls PyTorch's functional Adam, as `torch.optim.Adam` does, without the bookkeeping that would be a fifth of
    a compiled step on a small model.
    """

    def __init__(self, learner: Learner, lr: float, preconditioner_lr: float, clip: float | None) -> None:
        self._weights: list[Tensor] = list(trainable(learner))
        if not self._weights:
            raise FewstepError("The learner has nothing to train: all of its parameters are frozen.")
        self._names = [name for name, weight in learner.named_parameters() if weight.requires_grad]
        self._frozen = [(weight, not weight.requires_grad) for weight in learner.parameters()]
        self._clip = clip
        self._gradients = [torch.zeros_like(weight) for weight in self._weights]
        self._state = {moment: [torch.zeros_like(weight) for weight in self._weights] for moment in _MOMENTS[:2]}
        self._state["step"] = [torch.zeros((), dtype=torch.float32, device=w.device) for w in self._weights]
        self._fused = all(w.device.type in ("cpu", "cuda") and w.is_floating_point() for w in self._weights)

        of_preconditioner = {id(w) for m in learner.modules() if isinstance(m, Preconditioner) for w in m.parameters()}
        columns = [self._weights, self._gradients, *self._state.values()]
        self._groups = []
        for rate, wanted in ((lr, False), (preconditioner_lr, True)):
            members = [i for i, weight in enumerate(self._weights) if (id(weight) in of_preconditioner) == wanted]
            if members:
                self._groups.append((rate, [[column[i] for i in members] for column in columns]))

    def step(self, results: Iterable[Sequence[Tensor]], tasks: int, factor: float) -> float:
        """Update from sums of [loss, *gradients] over `tasks` tasks, and return the mean loss.

        If anything is not finite, nothing changes.
        """
        if any(weight.requires_grad == frozen for weight, frozen in self._frozen):
            raise FewstepError("A parameter was frozen or unfrozen after the Trainer was made. Make a new Trainer.")
        losses: list[Tensor] = []
        for loss, *gradients in results:
            with torch.no_grad():
                (torch._foreach_add_ if losses else torch._foreach_copy_)(self._gradients, gradients)
            losses.append(loss)
        with torch.no_grad():
            mean_loss = sum(loss.item() for loss in losses) / tasks
            norms = torch.stack(torch._foreach_norm(self._gradients)).tolist()
            norm = math.hypot(*norms) / tasks
            if not math.isfinite(mean_loss):
                raise DivergenceError(f"the query loss is {mean_loss}")
            if not math.isfinite(norm):
                name = next(name for name, size in zip(self._names, norms, strict=True) if not math.isfinite(size))
                raise DivergenceError(f"the meta-gradient of {name} is not finite")
            shrink = self._clip / norm if self._clip is not None and norm > self._clip else 1.0
            torch._foreach_mul_(self._gradients, shrink / tasks)
            for rate, (weights, means, first, second, steps) in self._groups:
                adam(
                    *(weights, means, first, second, [], steps),
                    fused=self._fused,
                    amsgrad=False,
                    beta1=0.9,
                    beta2=0.999,
                    lr=rate * factor,
                    weight_decay=0.0,
                    eps=1e-8,
                    maximize=False,
                )
        return mean_loss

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
                "The checkpoint was trained with other parameters frozen. Freeze the same, or choose another folder."
            )
        for key, tensor in own.items():
            tensor.copy_(saved[key])
