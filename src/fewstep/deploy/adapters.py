"""The ways to fit a support set: a head on fixed features, or a learner's own gradient steps."""

import abc
import copy
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.errors import DivergenceError, FewstepError, advice
from fewstep.heads.balanced import balanced_indices
from fewstep.heads.base import Head
from fewstep.heads.choices import Fit
from fewstep.heads.fitted import FittedHead, FittedLinear
from fewstep.inputs.support import Support
from fewstep.learners.base import Learner
from fewstep.learners.predictor import HeadPredictor, Predictor
from fewstep.learners.reptile import Reptile
from fewstep.learners.stepping import SteppingLearner
from fewstep.models.pretrained_net import Pretrained

MAX_STEPPING_EXAMPLES = 2000
_LOSS_GROWTH, _OUTPUT_GROWTH = 2, 1000  # factors, past which steps have diverged
_MAX_EXAMPLES_FOR_STATISTICS = 512


class Adapter(abc.ABC):
    @abc.abstractmethod
    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        """Fit to the rows `fitted`, and return the outputs for the rows `tested`."""

    @abc.abstractmethod
    def fit(self) -> tuple[nn.Module, FittedHead]:
        """Fit to all rows, and return an extractor and a head that need the support set no more."""


class HeadAdapter(Adapter):
    """Fits a head to fixed features.

    With `centred`, the targets have a mean of 0, as in training. Each fold is centred again on its own rows, since a
    held-out row must not be part of the mean.
    """

    def __init__(self, extractor: nn.Module, features: Tensor, y: Tensor, fit: Fit, centred: bool = False) -> None:
        self._extractor, self._features, self._y, self._fit, self._centred = extractor, features, y, fit, centred

    @torch.no_grad()
    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        offset = self._y[fitted].mean() if self._centred else 0
        return self._fit(self._features[fitted], self._y[fitted] - offset)(self._features[tested]).values + offset

    @torch.no_grad()
    def fit(self) -> tuple[nn.Module, FittedHead]:
        return self._extractor, self._fit(self._features, self._y)


class StepsAdapter(Adapter):
    """Takes a learner's gradient steps. With `balanced`, every class counts about equally in the inner loss."""

    def __init__(self, learner: SteppingLearner, support: Support, y: Tensor, steps: int, balanced: bool) -> None:
        if len(y) > MAX_STEPPING_EXAMPLES:
            remedy = advice("Use --method auto.", 'Use method="auto".')
            raise FewstepError(
                f"Adapting by steps takes up to {MAX_STEPPING_EXAMPLES:,} examples, not {len(y):,}. {remedy}"
            )
        self._device = next(learner.parameters()).device
        trunk = learner.model.trunk if isinstance(learner.model, Pretrained) else nn.Identity()
        self._learner, self._x, self._y = learner, extract_features(trunk, support, self._device), y
        self._steps, self._balanced, self._centred = steps, balanced, support.centred
        self._batch_size = support.format.batch_size
        if balanced and isinstance(learner, Reptile):
            learner.inner_batch = max(learner.inner_batch, int(y.max()) + 1)

    @torch.no_grad()
    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        extractor, head = self._adapted(fitted)
        return head(extractor(self._x[tested].to(self._device))).values.cpu()

    def fit(self) -> tuple[nn.Module, FittedHead]:
        return self._adapted(torch.arange(len(self._y)))

    def _adapted(self, rows: Tensor) -> tuple[nn.Module, FittedHead]:
        rows = rows[balanced_indices(self._y[rows])] if self._balanced else rows
        x, y = self._x[rows].to(self._device), self._y[rows].to(self._device)
        offset = y.mean() if self._centred else 0
        extractor, head = _adapt(self._learner, x, y - offset, self._steps)
        assert isinstance(head, FittedLinear)
        self._check_converged(extractor, head, x, y - offset)
        return extractor, FittedLinear(head.weight, head.bias + offset)

    @torch.no_grad()
    def _check_converged(self, extractor: nn.Module, head: FittedLinear, x: Tensor, y: Tensor) -> None:
        """Refuse steps that left the loss or the outputs far larger than at their start, and than is natural."""
        loss, largest = self._loss_and_largest(extractor, head, x, y)
        classes = len(head.bias)
        of_zeros = float(y.square().mean()) if y.is_floating_point() else math.log(classes)
        if loss <= _LOSS_GROWTH * of_zeros and largest <= _OUTPUT_GROWTH:
            return
        first_loss, first_largest = self._loss_and_largest(*_adapt(self._learner, x, y, steps=0), x, y)
        if not (math.isfinite(loss) and loss <= _LOSS_GROWTH * max(first_loss, of_zeros)):
            change = f"the loss on these examples from {first_loss:.3g} to {loss:.3g}"
        elif largest > _OUTPUT_GROWTH * max(first_largest, 1, float(y.abs().max())):
            change = f"the largest output on these examples from {first_largest:.3g} to {largest:.3g}"
        else:
            return
        remedy = advice("Lower --steps, use --method auto", 'Lower `steps`, use method="auto"')
        raise DivergenceError(
            f"Adapting diverged: {self._steps} step(s) took {change}. {remedy}, or train with a lower inner rate."
        )

    def _loss_and_largest(self, extractor: nn.Module, head: FittedHead, x: Tensor, y: Tensor) -> tuple[float, float]:
        outputs = torch.cat([head(extractor(part)).values for part in x.split(self._batch_size)])
        loss = F.mse_loss(outputs, y) if y.is_floating_point() else F.cross_entropy(outputs, y)
        return float(loss), float(outputs.abs().max())


def trained_fit(head: Head) -> Fit:
    """Fit a learner's own head, on the CPU, with the smaller classes repeated."""
    head = copy.deepcopy(head).cpu()

    def fit(features: Tensor, y: Tensor) -> FittedHead:
        rows = balanced_indices(y)
        return head.fit(features[rows], y[rows])

    return fit


def extractor_of(learner: Learner, support: Support, y: Tensor) -> nn.Module:
    """Copy the learner's model without its output layer. BatchNorm may take the support set's statistics."""
    if learner.controls_batch_norm():
        rows = torch.linspace(0, len(y) - 1, min(len(y), _MAX_EXAMPLES_FOR_STATISTICS)).round().long()
        device = next(learner.parameters()).device
        return _adapt(learner, support.encoded(rows.tolist()).to(device), y[rows].to(device), steps=0)[0]
    model = copy.deepcopy(learner.model).eval()
    model.head = nn.Identity()
    return model


@torch.no_grad()
def extract_features(function: Callable[[Tensor], Tensor], support: Support, device: torch.device) -> Tensor:
    features = torch.cat([function(x.to(device)).cpu() for x in support.batches()])
    if spoilt := (~features.isfinite()).flatten(1).any(1).nonzero()[:1, 0].tolist():
        raise DivergenceError(
            f"The backbone gives NaN or infinite features for {support.names[spoilt[0]]}. Check that example, or give "
            "another run or backbone."
        )
    return features


def _adapt(learner: Learner, x: Tensor, y: Tensor, steps: int) -> tuple[nn.Module, FittedHead]:
    """Adapt the learner, and split the result into an extractor and a head."""
    predictor = learner.adapt(x, y, steps=steps)
    assert isinstance(predictor, Predictor)
    model = predictor.model  # its BatchNorm layers hold the support set's statistics
    if isinstance(predictor, HeadPredictor):
        head = predictor.head
    else:
        weight, bias = (model.get_parameter(name).detach() for name in ("head.weight", "head.bias"))
        head = FittedLinear(weight.T.contiguous(), bias)
    model.head = nn.Identity()
    return model, head
