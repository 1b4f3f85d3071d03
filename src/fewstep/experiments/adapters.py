"""The ways to fit a support set: a head on fixed features, or a run's own steps."""

import abc
import copy
import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.errors import DivergenceError, FewstepError, advice
from fewstep.heads import SVM, GradientSteps, Prototypes
from fewstep.heads import balanced as linear
from fewstep.heads.base import Head
from fewstep.heads.fitted import LinearMap as Rule
from fewstep.inputs.support import Support
from fewstep.learners.base import Learner
from fewstep.learners.predictor import HeadPredictor, Predictor
from fewstep.learners.reptile import Reptile
from fewstep.learners.stepping import SteppingLearner
from fewstep.models.pretrained_net import Pretrained

Solver = Callable[[Tensor, Tensor], Rule]

HEADS = ("auto", "discriminant", "ridge", "prototypes", "svm", "steps")
MAX_STEPPING_EXAMPLES = 2000
_LOSS_GROWTH, _OUTPUT_GROWTH = 2, 1000  # factors, past which steps have diverged
_MOST_FOR_STATISTICS = 512
_MOST_FOR_AUTO_SVM = 100  # its time grows with the cube


class Adapter(abc.ABC):
    @abc.abstractmethod
    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        """Outputs for the rows `tested`, after fitting to the rows `fitted`."""

    @abc.abstractmethod
    def network(self) -> nn.Module:
        """A backbone of its own with a linear `head`, fitted to all rows, that needs no support set any more."""


class HeadAdapter(Adapter):
    def __init__(self, extractor: nn.Module, features: Tensor, y: Tensor, solve: Solver) -> None:
        self._extractor, self._features, self._y, self._solve = extractor, features, y, solve

    @torch.no_grad()
    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        return self._solve(self._features[fitted], self._y[fitted])(self._features[tested])

    @torch.no_grad()
    def network(self) -> nn.Module:
        network = copy.deepcopy(self._extractor)
        network.head = _linear(self._solve(self._features, self._y))
        return network


class StepsAdapter(Adapter):
    """With `balanced`, every class counts about equally in the inner loss. `centred` is as for `as_trained`."""

    def __init__(
        self, learner: SteppingLearner, support: Support, y: Tensor, steps: int, balanced: bool, centred: bool
    ) -> None:
        if len(y) > MAX_STEPPING_EXAMPLES:
            remedy = advice("Use --method auto.", 'Use method="auto".')
            raise FewstepError(
                f"Adapting by steps takes up to {MAX_STEPPING_EXAMPLES:,} examples, not {len(y):,}. {remedy}"
            )
        self._device = next(learner.parameters()).device
        trunk = learner.model.trunk if isinstance(learner.model, Pretrained) else nn.Identity()
        self._learner, self._x, self._y = learner, extract_features(trunk, support, self._device), y
        self._steps, self._balanced, self._centred = steps, balanced, centred
        self._batch_size = support.format.batch_size
        if balanced and isinstance(learner, Reptile):
            learner.inner_batch = max(learner.inner_batch, int(y.max()) + 1)

    @torch.no_grad()
    def predict(self, fitted: Tensor, tested: Tensor) -> Tensor:
        return self._adapted(fitted)(self._x[tested].to(self._device)).cpu()

    def network(self) -> nn.Module:
        return self._adapted(torch.arange(len(self._y)))

    def _adapted(self, rows: Tensor) -> nn.Module:
        rows = rows[linear.balanced_indices(self._y[rows])] if self._balanced else rows
        x, y = self._x[rows].to(self._device), self._y[rows].to(self._device)
        offset = y.mean() if self._centred else 0
        network = _plain(self._learner, x, y - offset, self._steps)
        self._check_converged(network, x, y - offset)
        network.get_parameter("head.bias").add_(offset)
        return network

    @torch.no_grad()
    def _check_converged(self, network: nn.Module, x: Tensor, y: Tensor) -> None:
        """Steps diverged if they left the loss or the outputs far larger than at their start, and than is natural."""
        loss, largest = self._loss_and_largest(network, x, y)
        classes = len(network.get_parameter("head.bias"))
        of_zeros = float(y.square().mean()) if y.is_floating_point() else math.log(classes)
        if loss <= _LOSS_GROWTH * of_zeros and largest <= _OUTPUT_GROWTH:
            return
        first_loss, first_largest = self._loss_and_largest(_plain(self._learner, x, y, steps=0), x, y)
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

    def _loss_and_largest(self, network: nn.Module, x: Tensor, y: Tensor) -> tuple[float, float]:
        outputs = torch.cat([network(part) for part in x.split(self._batch_size)])
        loss = F.mse_loss(outputs, y) if y.is_floating_point() else F.cross_entropy(outputs, y)
        return float(loss), float(outputs.abs().max())


def solvers(method: str, y: Tensor, steps: int | None) -> Mapping[str, Solver]:
    """The candidates for one of `HEADS`. The first is the default, which did best on other data."""
    regression = y.is_floating_point()
    if regression and method in ("discriminant", "prototypes", "svm"):
        raise FewstepError(f"The head {method} classifies, and cannot do regression. These can: auto, ridge, steps.")
    heads: dict[str, dict[str, Solver]] = {
        "discriminant": {f"a discriminant with shrinkage {s}": partial(linear.discriminant, s) for s in (1, 0.3, 3)},
        "ridge": {f"ridge with penalty {penalty}": partial(linear.ridge, penalty) for penalty in (0.3, 0.03, 3)},
        "prototypes": {"prototypes": partial(linear.centred, Prototypes(scale=5.0, normalize=True))},
        "svm": {f"an SVM with cost {c}": partial(linear.centred, SVM(c, 0.1, normalize=True)) for c in (10, 0.3)},
    }
    if method == "steps":
        counts = (100, 20, 500) if steps is None else (steps,)
        return {
            f"{count} gradient steps on a linear head": partial(linear.centred, GradientSteps(count))
            for count in counts
        }
    if method != "auto" or regression:
        return heads.get(method, heads["ridge"])
    tried = [each for name, each in heads.items() if name != "svm" or len(y) <= _MOST_FOR_AUTO_SVM]
    return {name: solve for each in tried for name, solve in each.items()}


def as_trained(head: Head, centred: bool, x: Tensor, y: Tensor) -> Rule:
    """If training had `centred` targets, each fit takes the mean of its own, which a held-out row must not be in."""
    rows, offset = linear.balanced_indices(y), y.mean() if centred else 0
    rule = head.fit(x[rows], y[rows] - offset)
    return Rule(rule.weight, rule.bias + offset)


def extractor_of(learner: Learner, support: Support, y: Tensor) -> nn.Module:
    """The learner's model without its output layer, with the support set's statistics if it normalises by those."""
    if learner.controls_batch_norm():
        rows = torch.linspace(0, len(y) - 1, min(len(y), _MOST_FOR_STATISTICS)).round().long()
        device = next(learner.parameters()).device
        model = _plain(learner, support.encoded(rows.tolist()).to(device), y[rows].to(device), steps=0)
    else:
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


def _plain(learner: Learner, x: Tensor, y: Tensor, steps: int) -> nn.Module:
    """The adapted backbone, with the support set's statistics stored in its BatchNorm layers."""
    predictor = learner.adapt(x, y, steps=steps)
    assert isinstance(predictor, Predictor)
    for name, ((mean, variance),) in predictor.support_statistics().items():
        layer = predictor.model.get_submodule(name.rpartition(".")[0])
        layer.running_mean, layer.running_var = mean.clone(), variance.clone()
    if isinstance(predictor, HeadPredictor):
        predictor.model.head = _linear(Rule(predictor.head.weight, predictor.head.bias))
    return predictor.model


def _linear(rule: Rule) -> nn.Linear:
    layer = nn.Linear(len(rule.weight), len(rule.bias), device="meta").requires_grad_(False)
    layer.load_state_dict({"weight": rule.weight.T.contiguous(), "bias": rule.bias}, assign=True)
    return layer
