"""The ways to fit a support set: a head on fixed features, a head after tuning, or a learner's own gradient steps."""

import abc
import contextlib
import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.analysis.cross_validation import splits
from fewstep.deploy.estimate import Grouping
from fewstep.engine.inference import fast_inference
from fewstep.errors import DivergenceError, FewstepError, advice
from fewstep.heads.balanced import balanced_indices
from fewstep.heads.base import Head
from fewstep.heads.choices import Fit
from fewstep.heads.fitted import FittedHead, FittedLinear
from fewstep.inputs.support import Support
from fewstep.learners.base import Learner
from fewstep.learners.classical import Classical
from fewstep.learners.predictor import HeadPredictor, Predictor
from fewstep.learners.reptile import Reptile
from fewstep.learners.stepping import SteppingLearner
from fewstep.learners.tuning import Take, TuningLearner
from fewstep.models.adapters import Tunable
from fewstep.models.class_probabilities import WithClassProbabilities
from fewstep.models.pretrained_net import Pretrained
from fewstep.models.sentence_encoder import SentenceEncoder
from fewstep.progress import Advance, progress
from fewstep.training.support_tuning import Tuning

MAX_STEPPING_EXAMPLES = 2000
_LOSS_GROWTH, _OUTPUT_GROWTH = 2, 1000  # factors, past which steps have diverged
_MAX_EXAMPLES_FOR_STATISTICS = 512
_EMBEDDED_AT_ONCE = 32
_EMBEDDING_COST = 0.5  # of an example, against a step of tuning on it


class Adapter(abc.ABC):
    """One way to fit a support set.

    Attributes:
        changes_extractor: whether fitting trains the extractor on the examples.
        enough: how many held-out examples will do, if each fold is so slow that not all are worth running.
    """

    changes_extractor = False
    enough: int | None = None

    @abc.abstractmethod
    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        """Fit to the rows `fitted`, and return the outputs for the rows `tested`."""

    @abc.abstractmethod
    def features(self, fitted: Tensor | None = None) -> Tensor:
        """Return the features of all rows, under the extractor that is fitted to these, by default to all."""

    @abc.abstractmethod
    def fit(self) -> tuple[nn.Module, FittedHead]:
        """Fit to all rows, and return an extractor and a head that need the support set no more."""


class HeadAdapter(Adapter):
    """Fits a head to fixed features.

    With `centred`, the targets have a mean of 0, as in training. Each fold is centred again on its own rows, since a
    held-out row must not be part of the mean. `names` are the features of one more example of each class.
    """

    def __init__(
        self,
        extractor: nn.Module,
        features: Tensor,
        y: Tensor,
        fit: Fit,
        centred: bool = False,
        names: Tensor | None = None,
    ) -> None:
        self._extractor, self._features, self._y, self._centred = extractor, features, y, centred
        self._fit = fit if names is None else lambda x, y: fit(torch.cat([x, names]), _with_names(y, len(names)))

    @torch.no_grad()
    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        x, y = self._features[fitted], self._y[fitted]
        if not self._centred:
            return self._fit(x, y)(self._features[tested]).values
        return self._fit(x, y - y.mean())(self._features[tested]).values + y.mean()

    def features(self, fitted: Tensor | None = None) -> Tensor:
        return self._features

    @torch.no_grad()
    def fit(self) -> tuple[nn.Module, FittedHead]:
        return self._extractor, self._fit(self._features, self._y)


class Tuner(NamedTuple):
    """A way to tune an extractor on some rows of a support set."""

    tuned: Callable[[list[int], Advance], nn.Module]  # returns a tuned copy
    work: Callable[[list[int]], float]  # how much that will report, in steps on one example
    enough: int  # as for `Adapter`


def whole_encoder(encoder: SentenceEncoder, take: Take, features: Tensor, members: Tensor) -> Tuner:
    def tuned(rows: list[int], advance: Advance) -> nn.Module:
        return Tuning().tuned(encoder, [take([row])[0] for row in rows], features[rows], members[rows], advance)

    return Tuner(tuned, lambda rows: Tuning().work(len(rows)), 300)


def adapters_of(learner: TuningLearner, take: Take, members: Tensor, steps: int | None) -> Tuner:
    def tuned(rows: list[int], advance: Advance) -> nn.Module:
        return learner.tuned(lambda some: take([rows[at] for at in some]), members[rows], steps, advance)

    return Tuner(tuned, lambda rows: learner.work(members[rows], steps), 100)


def tuning_examples(support: Support, names: Support | None, y: Tensor) -> tuple[Take, Tensor]:
    """Return how to take rows of the examples and, after them, of any class names, and which classes each row has."""
    inputs, every = support.format, y if names is None else _with_names(y, len(names))
    values = [*(support.values[index] for index in support.indices), *(() if names is None else names.values)]

    def take(rows: Sequence[int]) -> Tensor:
        return inputs.encoder()(inputs.tensor(inputs.stack([values[row] for row in rows])))

    return take, every if y.ndim == 2 else F.one_hot(every).bool()


class TuningAdapter(Adapter):
    """Tunes the extractor, and fits a head to its features. Each fold tunes a copy of its own.

    Args:
        take, total: give the examples, and then any class names, and say how many those are in all.
        stack: holds the progress bar.
    """

    changes_extractor = True

    def __init__(
        self, tuner: Tuner, take: Take, total: int, grouping: Grouping, fit: Fit, stack: contextlib.ExitStack
    ) -> None:
        self._tuner, self._take, self._total, self._y, self._fit = tuner, take, total, grouping.y, fit
        self.enough, self._tuned = tuner.enough, dict[bytes, HeadAdapter]()
        folds = [None, *(fitted for fitted, _ in splits(grouping.y, grouping.groups, self.enough))]
        work = sum(tuner.work(self._rows(fitted)) + _EMBEDDING_COST * total for fitted in folds)
        self._advance = stack.enter_context(progress("tuning", work))

    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        return self._after_tuning(fitted).predict(fitted, tested)

    def features(self, fitted: Tensor | None = None) -> Tensor:
        return self._after_tuning(fitted).features()

    def fit(self) -> tuple[nn.Module, FittedHead]:
        return self._after_tuning(None).fit()

    def _rows(self, fitted: Tensor | None) -> list[int]:
        return [*(range(len(self._y)) if fitted is None else fitted.tolist()), *range(len(self._y), self._total)]

    @torch.no_grad()
    def _after_tuning(self, fitted: Tensor | None) -> HeadAdapter:
        count, key = len(self._y), b"" if fitted is None else fitted.numpy().tobytes()
        if key not in self._tuned:
            extractor, parts = self._tuner.tuned(self._rows(fitted), self._advance), []
            for rows in torch.arange(self._total).split(_EMBEDDED_AT_ONCE):
                with fast_inference():
                    parts.append(extractor(self._take(rows.tolist()).to(next(extractor.parameters()).device)).cpu())
                self._advance(_EMBEDDING_COST * len(rows))
            features, kept = torch.cat(parts), extractor if fitted is None else nn.Identity()
            names = features[count:] if self._total > count else None
            self._tuned[key] = HeadAdapter(kept, features[:count], self._y, self._fit, names=names)
        return self._tuned[key]


class StepsAdapter(Adapter):
    """Takes a learner's gradient steps. With `balanced`, every class counts about equally in the inner loss."""

    changes_extractor = True

    def __init__(self, learner: SteppingLearner, support: Support, y: Tensor, steps: int, balanced: bool) -> None:
        if len(y) > MAX_STEPPING_EXAMPLES:
            remedy = advice("Use --method auto.", 'Use method="auto".')
            raise FewstepError(
                f"Adapting by steps takes up to {MAX_STEPPING_EXAMPLES:,} examples, not {len(y):,}. {remedy}"
            )
        self._device = next(learner.parameters()).device
        self._learner, self._y, self._fits = learner, y, dict[bytes, tuple[Tensor, Tensor]]()
        if isinstance(learner.model, Pretrained):
            self._x = extract_features(learner.model.trunk, support, self._device)
        else:
            self._x = support.encoded(range(len(y)))
        self._steps, self._balanced, self._centred = steps, balanced, support.centred
        self._batch_size = support.format.batch_size
        if balanced and isinstance(learner, Reptile):
            learner.inner_batch = max(learner.inner_batch, int(y.max()) + 1)

    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        return self._features_and_outputs(fitted)[1][tested]

    def features(self, fitted: Tensor | None = None) -> Tensor:
        return self._features_and_outputs(fitted)[0]

    def fit(self) -> tuple[nn.Module, FittedHead]:
        return self._final

    @functools.cached_property
    def _final(self) -> tuple[nn.Module, FittedHead]:
        return self._adapted(torch.arange(len(self._y)))

    def _features_and_outputs(self, fitted: Tensor | None) -> tuple[Tensor, Tensor]:
        if (key := b"" if fitted is None else fitted.numpy().tobytes()) not in self._fits:
            extractor, head = self._final if fitted is None else self._adapted(fitted)
            with torch.no_grad():
                device = head.get_buffer("weight").device
                features = torch.cat([extractor(part.to(device)) for part in self._x.split(self._batch_size)])
                self._fits[key] = features.cpu(), head(features).values.cpu()
        return self._fits[key]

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


def head_adapters(
    extractor: nn.Module,
    features: Tensor,
    y: Tensor,
    fits: Mapping[str, Fit],
    centred: bool = False,
    names: Tensor | None = None,
) -> dict[str, Adapter]:
    return {name: HeadAdapter(extractor, features, y, fit, centred, names) for name, fit in fits.items()}


def _with_names(y: Tensor, classes: int) -> Tensor:
    return torch.cat([y, torch.eye(classes, dtype=torch.bool) if y.ndim == 2 else torch.arange(classes)])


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
    model = _giving_features(copy.deepcopy(learner.model).eval(), learner)
    if isinstance(model, Tunable):
        model.fold_adapters()
    return model


@torch.no_grad()
def extract_features(function: Callable[[Tensor], Tensor], support: Support, device: torch.device) -> Tensor:
    parts = []
    with progress("embedding", len(support)) as advance, fast_inference():
        for x in support.batches():
            parts.append(function(x.to(device)).cpu())
            advance(len(x))
    features = torch.cat(parts)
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
    return _giving_features(model, learner), head


def _giving_features(model: nn.Module, learner: Learner) -> nn.Module:
    """Change a copy of the learner's model to return the features that the learner fits heads to."""
    extended = isinstance(learner, Classical) and learner.class_probabilities
    model.head = WithClassProbabilities(model.get_submodule("head")) if extended else nn.Identity()
    return model
