"""The base classes of heads."""

import abc
import math

import torch
from torch import Tensor, nn

from fewstep.data.episode import check_examples
from fewstep.data.labels import class_count
from fewstep.devices import cast_like, to_float64
from fewstep.errors import FewstepError, check_positive
from fewstep.heads.fitted import FittedHead, FittedLinear, LinearMap


class Head(nn.Module, abc.ABC):
    """A predictor that is fitted to each task's features, differentiably.

    Called on (support features, support targets, query features), it returns the queries' logits, or predictions for
    real-valued targets. A subclass implements `fit`.

    Attributes:
        regresses: whether it takes real-valued targets.
        pays_to_compile: whether its fit is so many small operations that compiling speeds it up.
    """

    regresses = False
    pays_to_compile = False

    @abc.abstractmethod
    def fit(self, features: Tensor, y: Tensor) -> FittedHead:
        """Fit to features (examples, ...) and their integer labels or real-valued targets. The head is unchanged."""

    def forward(self, support_features: Tensor, support_y: Tensor, query_features: Tensor) -> Tensor:
        return self.fit(support_features, support_y)(query_features).values

    def query_loss(self, support: Tensor, support_y: Tensor, queries: Tensor, query_y: Tensor) -> Tensor | None:
        """The loss to train on, from both sets' features, if the head has one of its own."""
        return None

    def require_regression(self) -> None:
        if not self.regresses:
            raise FewstepError(
                f"The {type(self).__name__} head classifies, and cannot do regression. "
                "Use the ridge head for real-valued targets, or give class labels as integers."
            )


class LinearHead(Head):
    """A head whose fit is a weight and a bias, so that it can also initialise an output layer.

    Args:
        scale: where the learned factor on the logits starts. Regression has none.
        normalize: divide the features by the support set's root-mean-square norm, so that the head's other
            settings mean the same for every extractor.
    """

    def __init__(self, scale: float, normalize: bool) -> None:
        super().__init__()
        check_positive("scale", scale)
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))
        self.normalize = bool(normalize)

    @abc.abstractmethod
    def _solve(self, features: Tensor, targets: Tensor, classifying: bool) -> LinearMap:
        """Fit a weight (d, k) and a bias (k) to features (n, d) and one-hot or real targets (n, k), in float64."""

    def forward(self, support_features: Tensor, support_y: Tensor, query_features: Tensor) -> Tensor:
        return self.solve(support_features, support_y)(query_features)

    def fit(self, features: Tensor, y: Tensor) -> FittedLinear:
        return FittedLinear(*self.solve(features, y))

    def solve(self, features: Tensor, y: Tensor) -> LinearMap:
        """Fit as `fit` does, and return plain tensors, without the cost of building a module."""
        check_examples("support", features, y)
        like = features if features.is_floating_point() else features.new_empty(0, dtype=torch.get_default_dtype())
        x = to_float64(features.reshape(len(features), -1))  # a Gram matrix squares the condition number
        mean_square = x.square().sum(1).mean() if self.normalize else x.new_ones(())
        size = torch.where(mean_square == 0, 1, mean_square).sqrt()
        if y.is_floating_point():
            self.require_regression()
            weight, bias = self._solve(x / size, to_float64(y.reshape(len(y), -1)), classifying=False)
            return LinearMap(cast_like(weight / size, like), cast_like(bias.view(y.shape[1:]), like))
        classes = class_count(y)
        one_hot = y[:, None] == torch.arange(classes, device=y.device)
        weight, bias = self._solve(x / size, to_float64(one_hot), classifying=True)
        scale = cast_like(self.log_scale.exp(), x)
        # A label that the support set skips is never predicted.
        bias = torch.where(one_hot.any(0), cast_like(scale * bias, like), torch.finfo(like.dtype).min / 2)
        return LinearMap(cast_like(scale / size * weight, like), bias)


def check_head(head: object) -> None:
    if not isinstance(head, Head):
        raise FewstepError(f"A head must be an instance from fewstep.heads, such as Ridge(), not {head!r}.")
