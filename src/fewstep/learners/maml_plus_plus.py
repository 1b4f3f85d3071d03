"""MAML with rates, losses and BatchNorm parameters for each step."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode
from fewstep.errors import check_count
from fewstep.learners.base import Loss
from fewstep.learners.functional import batch_norms
from fewstep.learners.maml import MAML, Gradients, TaskState
from fewstep.learners.normalization import Normalization
from fewstep.learners.selection import Patterns
from fewstep.learners.stepping import AdaptationData
from fewstep.rules.base import Preconditioner, of_step

_LOSS = ".loss"  # the sum so far, kept among a task's tensors


class StepRates(Preconditioner):
    """P(g) = rₖ·g at step k, with one learned r for each tensor and step, which starts at 1."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        check_count("steps", steps)
        self.steps = int(steps)

    def initial(self, weight: Tensor) -> dict[str, Tensor]:
        return {"rates": weight.new_ones(self.steps)}

    def precondition(self, gradient: Tensor, learned: Mapping[str, Tensor], step: int) -> Tensor:
        return of_step(learned["rates"], step) * gradient


class MAMLPlusPlus(MAML):
    """MAML with three changes. The other arguments are `MAML`'s.

    - Each tensor learns its own inner rate for each step.
    - BatchNorm's scale and offset do not adapt. After each step they are replaced by learned ones of that step's own.
    - The meta-loss is Σₖ vₖ·L_query(θₖ) over steps 1 to K. The weights v start equal and move linearly to the last.

    Steps past those trained with reuse the last step's values.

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
            rule=StepRates(steps),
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

    def start_episode(self, episode: Episode) -> TaskState:
        tensors, rule_state = super().start_episode(episode)
        return TaskState(tensors | {_LOSS: torch.zeros_like(self.step_weights[0])}, rule_state)

    def step_episode(self, episode: Episode, state: TaskState, step: int) -> TaskState:
        tensors, rule_state = super().step_episode(episode, state, step)
        loss = tensors[_LOSS] + of_step(self.step_weights, step) * self._query_loss(tensors, episode)
        return TaskState(tensors | {_LOSS: loss}, rule_state)

    def finish_episode(self, episode: Episode, state: TaskState) -> Tensor:
        return state.tensors[_LOSS].clone()

    def inner_step(
        self, state: TaskState, data: AdaptationData, step: int, gradients: Gradients | None = None
    ) -> TaskState:
        norms = {name: of_step(values, step).clone() for name, values in zip(self._norms, self.norms, strict=True)}
        tensors, rule_state = super().inner_step(state, data, step, gradients)
        return TaskState(tensors | norms, rule_state)

    def resume_settings(self) -> dict[str, object]:
        return super().resume_settings() | {"anneal": self.anneal}
