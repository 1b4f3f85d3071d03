"""Choosing among the ways to fit a support set, estimating the result's score, and calibrating it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.analysis import cross_validation, label_sets
from fewstep.analysis.cross_validation import HeldOut
from fewstep.deploy.adapters import Adapter, HeadAdapter
from fewstep.deploy.estimate import Grouping, estimate, estimate_label_sets
from fewstep.errors import DivergenceError, option
from fewstep.heads.choices import candidates
from fewstep.heads.familiarity import Familiarity, class_distance
from fewstep.heads.fitted import FittedHead, FittedLinear

_MOST_FOR_NESTING = 200  # held-out examples. With more, a choice by two standard errors flatters no estimate
NAMES_NOTE = "The class names fit their examples, so each counts as one more."
_NAME_RANK = 0.6  # the share of other classes' names that must be farther from an example than its own. Chance is 0.5
_APART = 0.25  # a mean cosine. With DINOv2, birds that tuning harmed were below it, and road signs that it helped above


@dataclass(frozen=True)
class Selected:
    """The adapter that was chosen, fitted to all examples. `scale` is the factor on its head's values."""

    adapter: Adapter
    extractor: nn.Module
    head: FittedHead
    held: HeldOut | None
    scale: float
    calibration: Sequence[float] | None  # the factor and the offset that the logits were given
    summary: dict[str, Any]

    def familiarity(self, grouping: Grouping) -> Familiarity | None:
        """Measure the distances of held-out examples, under extractors that were not adapted to them."""
        y = grouping.y

        def distances(fitted: Tensor, tested: Tensor) -> Tensor:
            features = self.adapter.features(fitted)
            return class_distance(features[fitted], y[fitted], features[tested])

        held = cross_validation.held_out(distances, y, grouping.groups, enough=self.adapter.enough)
        return held and Familiarity.of(self.adapter.features(), y, held.outputs, len(held.groups.unique()))

    def suspects(self, names: Sequence[str], labels: Sequence[Any], expected: Callable[[float], Any]) -> list[Any]:
        found = cross_validation.suspects(self.held) if self.held and self.held.y.dtype != torch.bool else []
        return [{"input": names[row], "label": labels[row], "expected": expected(guess)} for row, guess in found]


def select(
    adapters: Mapping[str, Adapter],
    grouping: Grouping,
    classes: Sequence[Hashable] | None,
    target_scale: float = 1.0,
    calibration: Sequence[float] | None = None,
) -> Selected:
    """Choose an adapter by cross-validation. The first is the default. `calibration` is used if none can be found."""
    y, groups, enough = grouping.y, grouping.groups, next(iter(adapters.values())).enough
    predictors = {name: adapter.predict for name, adapter in adapters.items()}
    chosen = (
        next(iter(adapters)) if y.dtype == torch.bool else cross_validation.choose(predictors, y, groups, None, enough)
    )
    (extractor, head), scale = adapters[chosen].fit(), target_scale
    _check_finite(chosen, *extractor.state_dict().values(), *head.state_dict().values())
    held = cross_validation.held_out(predictors[chosen], y, groups, enough=adapters[chosen].enough)
    summary: dict[str, Any] = {
        "method": chosen,
        "examples": len(y),
        "classes": classes and len(classes),
        "metric": "mse" if classes is None else "accuracy",
        "tested": 0 if held is None else len(held.rows),
        "groups": 0 if held is None else len(held.groups.unique()),
    }
    summary |= {"mean": None, "low": None, "high": None, "baseline": None, "suspects": []}
    summary |= {"no_estimate": grouping.why_no_estimate(), "notes": grouping.notes()}
    if held is not None:
        _check_finite(chosen, held.outputs)
    if held is not None and y.dtype == torch.bool:
        calibration = factor, offset = label_sets.platt_scaling(held.outputs, held.y)
        summary |= estimate_label_sets(held, (factor * held.outputs + offset).sigmoid(), bool(y.any(1).all()))
    elif held is not None:
        nests = len(predictors) > 1 and enough is None and len(held.rows) <= _MOST_FOR_NESTING
        nested = cross_validation.nested(predictors, y, groups) if nests else None
        summary |= estimate(nested or held, y, groups, scale)
        calibration = None if classes is None else (cross_validation.inverse_temperature(held), 0.0)
    if calibration and y.dtype == torch.bool:
        assert isinstance(head, FittedLinear)
        head = FittedLinear(calibration[0] * head.weight, calibration[0] * head.bias + calibration[1])
    elif calibration:
        scale = calibration[0]
    return Selected(
        adapters[chosen], extractor, head, held, scale, calibration, summary | {"calibrated": bool(calibration)}
    )


def names_help(features: Tensor, names: Tensor, grouping: Grouping) -> bool:
    """Whether the class names should count as examples.

    They must lie nearer to their own examples than to others, and cross-validation must not prefer to do without.
    """
    y = grouping.y
    members = y if y.ndim == 2 else F.one_hot(y, len(names)).bool()
    closeness = F.normalize(features - features.mean(0), dim=1) @ F.normalize(names - names.mean(0), dim=1).T
    ranks = closeness.argsort(1).argsort(1) / (len(names) - 1)
    if ranks[members].mean() < _NAME_RANK:
        return False
    if y.ndim == 2:
        return True
    ways, (fit, *_) = {"with": names, "without": None}, candidates("prototypes", y).values()
    predictors = {way: HeadAdapter(nn.Identity(), features, y, fit, names=each).predict for way, each in ways.items()}
    return cross_validation.choose(predictors, y, grouping.groups) == "with"


def single_examples_are_apart(features: Tensor, y: Tensor) -> bool:
    """Whether most classes have one example, and the classes' features are far apart. Tuning then does harm."""
    return bool(y.bincount().double().quantile(0.5) <= 1) and mean_cosine(features, y) < _APART


def mean_cosine(features: Tensor, y: Tensor) -> float:
    """The mean cosine between the mean features of two different classes."""
    means = F.normalize(F.one_hot(y).to(features).T @ F.normalize(features, dim=1), dim=1)
    return float((means @ means.T).sum() - len(means)) / (len(means) * (len(means) - 1))


def _check_finite(method: str, *tensors: Tensor) -> None:
    if not all(torch.isfinite(tensor).all() for tensor in tensors):
        raise DivergenceError(f"Adapting by {method} diverged on these examples. Use another {option('method')}.")
