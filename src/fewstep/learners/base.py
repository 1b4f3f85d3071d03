"""What the engine, the trainer and evaluation ask of a learner."""

import abc
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from fewstep.data.episode import Episode

Loss = Callable[[Tensor, Tensor], Tensor]


class Learner(nn.Module, abc.ABC):
    """A model together with a way to adapt it."""

    model: nn.Module
    loss: Loss
    normalization: str

    @abc.abstractmethod
    def meta_loss(self, episode: Episode) -> Tensor:
        """The query loss after adapting to the support set, differentiable in `self.parameters()`."""

    @abc.abstractmethod
    def adapt(self, support_x: Tensor, support_y: Tensor, *, steps: int | None = None) -> nn.Module:
        """A separate module that predicts for this task. The learner is unchanged."""

    @abc.abstractmethod
    def _predictions(self, episode: Episode, steps: Sequence[int | None]) -> list[Tensor]:
        """What `adapt(..., steps=k)(query_x)` gives for each k, without the cost of building predictors."""

    @abc.abstractmethod
    def _settings(self) -> dict[str, object]:
        """What decides the result besides the tensors, as JSON values. A checkpoint resumes only under the same."""

    def forward(self, episode: Episode) -> Tensor:
        return self.meta_loss(episode)
