"""What the learners share that adapt by changing the model's weights."""

import abc
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from fewstep.data.episode import Episode, check_examples, checked
from fewstep.errors import check_count, check_rate
from fewstep.learners.base import Learner, Loss, Tensors
from fewstep.learners.features import Extractor
from fewstep.learners.normalization import Normalization, Statistics, queries_use_support
from fewstep.learners.predictor import Predictor
from fewstep.learners.selection import output_modules
from fewstep.learners.wrapping import warn_without_statistics


class SteppingLearner(Learner):
    """Takes `steps` steps at the rate `lr` on the support set."""

    def __init__(self, model: nn.Module, loss: Loss, steps: int, lr: float, normalization: Normalization) -> None:
        check_count("steps", steps, minimum=0)
        check_rate("lr", lr)
        super().__init__(model, loss, normalization)
        warn_without_statistics(model, normalization)
        self.steps = int(steps)
        self.lr = float(lr)

    @abc.abstractmethod
    def _walk(self, x: Tensor, y: Tensor) -> Iterator[Tensors]:
        """The model's tensors after 0, 1, 2, … steps, without end and without a graph."""

    def adapt(self, support_x: Tensor, support_y: Tensor, *, steps: int | None = None) -> nn.Module:
        """Return a separate module that predicts for this task. The learner is unchanged, and no graph is kept.

        `steps` overrides the number trained with, and may be 0. Dropout is off, so the result is deterministic.
        """
        check_examples("support", support_x, support_y)
        with self._testing():
            *_, tensors = self._path(support_x, support_y, [steps])
            return Predictor(self.model, tensors, self._statistics(tensors, support_x), self.normalization)

    def _predictions(self, episode: Episode, steps: Sequence[int | None]) -> list[Tensor]:
        support_x, support_y, query_x, _ = checked(episode)
        wanted = self._counts(steps)
        with self._testing():
            path = zip(sorted(set(wanted)), self._path(support_x, support_y, steps), strict=True)
            predictions = {count: self._predict(tensors, support_x, query_x) for count, tensors in path}
        return [predictions[count] for count in wanted]

    def _extractor(self) -> Extractor:
        return Extractor(output_modules(self.model))

    def _path(self, x: Tensor, y: Tensor, steps: Sequence[int | None]) -> Iterator[Tensors]:
        """The weights after each of the distinct step counts, in ascending order."""
        wanted = set(self._counts(steps))
        x, y = (tensor.clone() if tensor.is_inference() else tensor for tensor in (x, y))
        for step, tensors in zip(range(max(wanted) + 1), self._walk(x, y), strict=False):
            if step in wanted:
                yield tensors

    def _counts(self, steps: Sequence[int | None]) -> list[int]:
        counts = [self.steps if count is None else count for count in steps]
        for count in counts:
            check_count("steps", count, minimum=0)
        return counts

    def _predict(self, tensors: Tensors, support_x: Tensor, query_x: Tensor) -> Tensor:
        given = self._statistics(tensors, support_x) if queries_use_support(self.normalization, query_x) else None
        return self._run(tensors, query_x, given)[0]

    def _statistics(self, tensors: Tensors, support_x: Tensor) -> Statistics:
        return self._run(tensors, support_x)[1] if self._steers_batch_norm() else {}
