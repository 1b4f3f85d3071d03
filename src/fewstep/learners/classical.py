"""Ordinary training, with or without a regulariser that clusters the features."""

import copy
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.episode import Episode, Inputs, can_concatenate, checked, concatenate, take_examples
from fewstep.data.labels import class_count, holds_values
from fewstep.errors import FewstepError, check_rate
from fewstep.heads.base import Head
from fewstep.heads.ridge import Ridge
from fewstep.learners.base import Loss
from fewstep.learners.features import Extractor
from fewstep.learners.fitting import FittingLearner
from fewstep.learners.functional import batch_norms, evaluating, holding, tensors_of
from fewstep.learners.losses import explaining_shapes
from fewstep.learners.normalization import Normalization
from fewstep.learners.selection import output_modules
from fewstep.measures import _TooFewError, r_hv


class Classical(FittingLearner):
    """Train a classifier over all training classes. To adapt, fit a head in the place of its output layer.

        loss = cross-entropy + coefficient · regularizer(features, labels)

    It trains on batches (x, y) in which a label names the same class every time, such as a DataLoader's or
    `ImageSet.batches`. An episode counts as one batch: its support set and its queries together.

    Args:
        model: a classifier with an output per training class. Its features are what enters its last layer.
        loss: maps (logits, labels) to one number.
        regularizer: such as `measures.quadruple_fc` or `measures.quadruple_hv`.
        coefficient: the regulariser's weight.
        head: from `fewstep.heads`, by default ridge regression on normalised features. It is not trained.
        class_probabilities: the head also sees the probabilities that the model gives the training classes. This
            helps where those are many, and resemble the new ones. It does not change the training loss.
        normalization: where BatchNorm takes its statistics from in testing. Training is ordinary BatchNorm.

    Reference: Goldblum et al. 2020, "Unraveling Meta-Learning: Understanding Feature Representations for Few-Shot
    Tasks".
    """

    labels_are_global = True

    def __init__(
        self,
        model: nn.Module,
        loss: Loss = F.cross_entropy,
        *,
        regularizer: Callable[[Tensor, Tensor], Tensor] | None = None,
        coefficient: float = 0.1,
        head: Head | None = None,
        class_probabilities: bool = False,
        normalization: Normalization = "running",
    ) -> None:
        head = Ridge(penalty=0.1, normalize=True) if head is None else copy.deepcopy(head)
        super().__init__(model, loss, normalization, head)
        check_rate("coefficient", coefficient)
        if id(regularizer) == id(r_hv) or not (regularizer is None or callable(regularizer)):
            raise FewstepError(
                "The regularizer must be a function of (features, labels), such as fewstep.measures.quadruple_fc or "
                f"quadruple_hv, not {regularizer!r}."
            )
        self._layers = output_modules(model)
        if self._layers == ("",):
            raise FewstepError("The model must have layers that give features, and then an output layer of its own.")
        self.head.requires_grad_(False)
        self.regularizer = regularizer
        self.coefficient = float(coefficient)
        self.class_probabilities = bool(class_probabilities)

    def feature_extractor(self) -> Extractor:
        return Extractor(self._layers, self.class_probabilities)

    def meta_loss(self, episode: Episode | tuple[Inputs, Tensor]) -> Tensor:
        """The training loss of a batch (x, y)."""
        return self.loss_through(self.feature_extractor().with_output, episode)

    def loss_through(self, forward: Callable[[nn.Module, Inputs], tuple[Tensor, Tensor]], episode: object) -> Tensor:
        """Compute the training loss, with `forward` giving the model's features and logits."""
        support_x, support_y, query_x, query_y = self.as_episode(episode)
        parts = [concatenate([support_x, query_x])] if can_concatenate(support_x, query_x) else [support_x, query_x]
        labels = torch.cat([support_y, query_y])
        learning = self.training and torch.is_grad_enabled()
        with (
            holding(self.model, tensors_of(self.model) if learning else self.copy_tensors()),
            evaluating([] if learning else batch_norms(self.model)),
            explaining_shapes(parts[0]),
        ):
            results = [forward(self.model, x) for x in parts]
        if not isinstance(results[0][1], Tensor):
            raise FewstepError(
                f"Classical training needs logits, but the model returns a {type(results[0][1]).__name__}. "
                "End it in an output layer with one output for each training class."
            )
        features, logits = concatenate(results) if len(results) > 1 else results[0]
        if holds_values(labels) and class_count(labels) > logits.shape[-1]:
            raise FewstepError(
                f"A label is {int(labels.max())}, but the model has {logits.shape[-1]} outputs. "
                "Give it one for each training class."
            )
        loss = self.compute_loss(logits, labels)
        if self.regularizer is None:
            return loss
        try:
            return loss + self.coefficient * self.regularizer(features, labels)
        except _TooFewError as error:  # such as a DataLoader's short last batch
            warnings.warn(f"A batch is trained on without the regularizer. {error}", stacklevel=1)
            return loss

    def as_episode(self, item: object) -> Episode:
        if isinstance(item, tuple | list) and len(item) == 2:
            x, y, *_ = checked((*item, *item))
            # A batch of one is given twice, which leaves its mean loss as it is.
            first, rest = slice(1), slice(1 if len(y) > 1 else 0, None)
            item = take_examples(x, first), y[first], take_examples(x, rest), y[rest]
        episode = checked(item)
        if episode.support_y.is_floating_point():
            raise FewstepError("Classical training needs class labels, and cannot do regression. Use the ridge head.")
        return episode

    def resume_settings(self) -> dict[str, object]:
        given = self.regularizer
        name = None if given is None else getattr(given, "__name__", type(given).__name__)
        own = {"regularizer": name, "coefficient": self.coefficient, "class_probabilities": self.class_probabilities}
        return super().resume_settings() | own
