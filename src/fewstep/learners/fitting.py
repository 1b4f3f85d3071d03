"""The base class of learners that adapt by fitting a head to fixed features."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fewstep.data.episode import Episode, Inputs, check_examples
from fewstep.heads.base import Head, check_head
from fewstep.learners.base import Learner, Loss, Scorer, plain_settings
from fewstep.learners.batch import Batch
from fewstep.learners.features import Extractor
from fewstep.learners.normalization import Normalization
from fewstep.learners.predictor import HeadPredictor


class FittingLearner(Learner):
    """Fits `head` to the model's output, unless a subclass has another `feature_extractor`."""

    def __init__(self, model: nn.Module, loss: Loss, normalization: Normalization, head: Head) -> None:
        super().__init__(model, loss, normalization)
        check_head(head)
        self.head = head

    def adapt(self, support_x: Inputs, support_y: Tensor, *, steps: int | None = None) -> nn.Module:
        """Return a separate module that predicts for this task, which may have any number of classes.

        The learner is unchanged, and no graph is kept. `steps` is ignored, since the model's weights do not move.
        """
        support_x = check_examples("support", support_x, support_y)
        with self.testing_mode():
            tensors, extractor = self.copy_tensors(), self.feature_extractor()
            features, statistics = self.run_model(tensors, support_x, how=extractor)
            fitted = self.head.fit(features, support_y)
            return HeadPredictor(self.model, tensors, statistics, self.normalization, extractor, fitted)

    def score_each(
        self, episodes: Sequence[Episode], steps: Sequence[int | None], batch: Batch, scorer: Scorer
    ) -> list[list[Any]]:
        features = self.features_of_each(self.feature_extractor(), [(e.support_x, e.query_x) for e in episodes], batch)
        with self.testing_mode():
            return [
                [scorer(self.head(support, episode.support_y, query), episode)] * len(steps)
                for (support, query), episode in zip(features, episodes, strict=True)
            ]

    def feature_extractor(self) -> Extractor:
        return Extractor()

    def resume_settings(self) -> dict[str, object]:
        own = {"learner": type(self).__name__, "normalization": self.normalization}
        return own | plain_settings("head", self.head)
