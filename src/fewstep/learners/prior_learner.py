"""The learner of a table's Gaussian process."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fewstep.data.episode import Episode
from fewstep.heads.gaussian_process.ensemble import Belief
from fewstep.heads.gaussian_process.head import GaussianProcess
from fewstep.learners.base import Loss, Scorer
from fewstep.learners.batch import Batch
from fewstep.learners.head_learner import HeadLearner


class PriorLearner(HeadLearner):
    """A Gaussian process on the encoded columns themselves. Without an extractor, it can score many tasks at once."""

    head: GaussianProcess

    def __init__(self, head: GaussianProcess, loss: Loss) -> None:
        super().__init__(nn.Flatten(), head, loss)

    def score_each(
        self, episodes: Sequence[Episode], steps: Sequence[int | None], batch: Batch, scorer: Scorer
    ) -> list[list[Any]]:
        with self.testing_mode():
            values = self.head.ensemble.predict(self._belief(episodes), self.head.classes)
            return [[scorer(each, episode)] * len(steps) for each, episode in zip(values, episodes, strict=True)]

    @torch.no_grad()
    def intervals(self, episodes: Sequence[Episode], probability: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the lower bounds, the means and the upper bounds, as (tasks, queries, 1)."""
        return self.head.ensemble.interval(self._belief(episodes), probability)

    def _belief(self, episodes: Sequence[Episode]) -> Belief:
        """The episodes must have one shape."""
        ensemble, classes = self.head.ensemble, self.head.classes
        x, y, queries, _ = (
            torch.stack(parts)[None].to(ensemble.weights.device) for parts in zip(*episodes, strict=True)
        )
        posterior, _ = ensemble.condition(x, y, torch.ones_like(x[..., 0], dtype=torch.bool), classes)
        return ensemble.believe(posterior, queries, classes)
