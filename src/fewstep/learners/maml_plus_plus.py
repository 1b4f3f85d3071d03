"""MAML with rates, losses and BatchNorm parameters for each step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode
from fewstep.errors import check_count
from fewstep.learners.base import Loss, Tensors
from fewstep.learners.functional import batch_norms
from fewstep.learners.maml import MAML
from fewstep.learners.normalization import Normalization
from fewstep.learners.selection import Patterns
from fewstep.rules.base import carried, of_step
from fewstep.rules.step_rates import StepRates

_LOSS = carried("loss")


class MAMLPlusPlus(MAML):
    """MAML with three changes. The other arguments are `MAML`'s.

    - Each tensor learns its own inner rate for each step.
    - BatchNorm's scale and offset do not adapt. After each step they are replaced by learned ones of that step's own.
    - The meta-loss is Σₖ vₖ·L_query(θₖ) over steps 1 to K. The weights v start equal and move linearly to the last.

    Args:
        anneal: after this many of a `Trainer`'s updates, only the last step counts. A loop of your own sets
            `step_weights` itself.

    Reference: Antoniou et al. 2019, "How to Train Your MAML".
    """

    step_weights: Tensor

    def __init__(
        self,
        model: nn.Module,
        loss: Loss = F.cross_entropy,
        steps: int = 5,
        lr: float = 0.01,
        *,
        anneal: int = 5000,
        first_order: bool = False,
        normalization: Normalization = "support",
        adapted: Patterns | None = None,
    ) -> None:
        check_count("anneal", anneal, minimum=0)
        affine = {id(weight) for layer in batch_norms(model) for weight in layer.parameters() if weight.requires_grad}
        norms = {name: weight for name, weight in model.named_parameters() if id(weight) in affine}
        patterns = [adapted] if isinstance(adapted, str) else list(adapted or ["*"])
        super().__init__(
            model,
            loss,
            steps,
            lr,
            preconditioner=StepRates(steps),
            first_order=first_order,
            normalization=normalization,
            adapted=[*patterns, *(f"!{name}" for name in norms)],
        )
        self.anneal = int(anneal)
        self._norms = list(norms)
        self.norms = nn.ParameterList(weight.detach().repeat(steps, 1) for weight in norms.values())
        self.register_buffer("step_weights", model.get_parameter(self._adapted[0]).new_empty(steps))
        self.on_update_start(0)

    def on_update_start(self, iteration: int) -> None:
        steps = len(self.step_weights)
        early = max(0.0, 1 - iteration / self.anneal) / steps if self.anneal else 0.0
        self.step_weights.fill_(early)[-1] = 1 - early * (steps - 1)

    def _begin(self, episode: Episode) -> Tensors:
        return super()._begin(episode) | {_LOSS: torch.zeros_like(self.step_weights[0])}

    def _advance(self, episode: Episode, state: Tensors, step: int) -> Tensors:
        state = super()._advance(episode, state, step)
        return state | {_LOSS: state[_LOSS] + of_step(self.step_weights, step) * self._query_loss(state, episode)}

    def _end(self, episode: Episode, state: Tensors) -> Tensor:
        return state[_LOSS].clone()

    def _step(self, tensors: Tensors, x: Tensor, y: Tensor, number: int, *, meta: bool = False) -> Tensors:
        own = {name: of_step(values, number).clone() for name, values in zip(self._norms, self.norms, strict=True)}
        return super()._step(tensors, x, y, number, meta=meta) | own

    def resume_settings(self) -> dict[str, object]:
        return super().resume_settings() | {"anneal": self.anneal}
