"""The base class of learners that adapt by changing the model's weights."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from fewstep.data.episode import Episode, Inputs, check_examples, map_tensors, tensors_in
from fewstep.errors import check_count, check_rate
from fewstep.learners.base import Learner, Loss, Scorer, Tensors
from fewstep.learners.batch import Batch
from fewstep.learners.features import Extractor
from fewstep.learners.functional import holding
from fewstep.learners.losses import check_no_own_reference
from fewstep.learners.normalization import Normalization, Statistics, queries_use_support
from fewstep.learners.predictor import Predictor
from fewstep.learners.selection import output_modules
from fewstep.learners.wrapping import check_same_names, warn_without_statistics

AdaptationData = tuple[Inputs, ...]  # (support_x, support_y), and then query_x for a transductive rule


class SteppingLearner(Learner):
    """Takes `steps` steps at the rate `lr` on the support set."""

    _adapted: list[str]

    def __init__(self, model: nn.Module, loss: Loss, steps: int, lr: float, normalization: Normalization) -> None:
        check_count("steps", steps, minimum=0)
        check_rate("lr", lr)
        super().__init__(model, loss, normalization)
        warn_without_statistics(model, normalization)
        self.steps = int(steps)
        self.lr = float(lr)
        self._parameter_names = frozenset(name for name, _ in model.named_parameters())

    @abc.abstractmethod
    def _walk(self, supports: Sequence[AdaptationData], batch: Batch) -> Iterator[list[Tensors]]:
        """Each task's tensors after 0, 1, 2, … steps, without end and without a graph."""

    def adapt(self, support_x: Inputs, support_y: Tensor, *, steps: int | None = None) -> nn.Module:
        """Return a separate module that predicts for this task. The learner is unchanged, and no graph is kept.

        `steps` overrides the number trained with, and may be 0. Dropout is off, so the result is deterministic.
        """
        support_x = check_examples("support", support_x, support_y)
        self.check_model()
        with self.testing_mode():
            ((tensors,),) = self.weights_after([(support_x, support_y)], [steps], Batch(1))
            return self._predictor(tensors, self.support_statistics(tensors, support_x))

    def _predictor(self, tensors: Tensors, statistics: Statistics) -> nn.Module:
        return Predictor(self.model, tensors, statistics, self.normalization)

    def check_model(self) -> None:
        check_same_names(self.model, self._parameter_names)

    def score_each(
        self, episodes: Sequence[Episode], steps: Sequence[int | None], batch: Batch, scorer: Scorer
    ) -> list[list[Any]]:
        wanted = self._counts(steps)
        scores: list[dict[int, Any]] = [{} for _ in episodes]
        with self.testing_mode():
            path = self.weights_after([self.adaptation_data(episode) for episode in episodes], steps, batch)
            for count, adapted in zip(sorted(set(wanted)), path, strict=True):
                rows = [(tensors, e.support_x, e.query_x) for tensors, e in zip(adapted, episodes, strict=True)]
                for task, predictions in enumerate(batch.each(self._predict, rows)):
                    with holding(self.model, adapted[task]):
                        scores[task][count] = scorer(predictions, episodes[task])
        return [[task[count] for count in wanted] for task in scores]

    def adaptation_data(self, episode: Episode) -> AdaptationData:
        """Return the parts of an episode that adapting may read."""
        return episode[:2]

    def feature_extractor(self) -> Extractor:
        return Extractor(output_modules(self.model))

    def weights_after(
        self, supports: Sequence[AdaptationData], steps: Sequence[int | None], batch: Batch
    ) -> Iterator[list[Tensors]]:
        """The tasks' weights after each of the distinct step counts, in ascending order."""
        wanted = set(self._counts(steps))
        supports = [map_tensors(_outside_inference_mode, support) for support in supports]
        for step, adapted in zip(range(max(wanted) + 1), self._walk(supports, batch), strict=False):
            if step in wanted:
                yield adapted

    def _counts(self, steps: Sequence[int | None]) -> list[int]:
        counts = [self.steps if count is None else count for count in steps]
        for count in counts:
            check_count("steps", count, minimum=0)
        return counts

    def _predict(self, tensors: Tensors, support_x: Inputs, query_x: Inputs) -> Tensor:
        given = (
            self.support_statistics(tensors, support_x) if queries_use_support(self.normalization, query_x) else None
        )
        return self._outputs(tensors, query_x, given)

    def _outputs(self, tensors: Tensors, x: Inputs, given: Statistics | None = None, fused: bool = False) -> Tensor:
        return self.run_model(tensors, x, given, fused=fused)[0]

    def _query_loss(self, tensors: Tensors, episode: Episode) -> Tensor:
        predictions = self._predict(tensors, episode.support_x, episode.query_x)
        with holding(self.model, tensors):  # a penalty in the loss is on the adapted weights
            return self.compute_loss(predictions, episode.query_y)

    def _support_loss(self, tensors: Tensors, x: Inputs, y: Tensor, fused: bool, predictions: Any = None) -> Tensor:
        predictions = self._outputs(tensors, x, fused=fused) if predictions is None else predictions
        with holding(self.model, tensors):
            loss = self.compute_loss(predictions, y)
        check_no_own_reference(loss, self.model, self._adapted, [*tensors.values(), *tensors_in(x), y])
        return loss

    def support_statistics(self, tensors: Tensors, support_x: Inputs) -> Statistics:
        return self.run_model(tensors, support_x)[1] if self.controls_batch_norm() else {}


def _outside_inference_mode(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor
