"""Adapting a source of features to labelled examples: choosing how to fit them, and calibrating the result."""

import logging
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fewstep.analysis import cross_validation
from fewstep.data.seen import Seen
from fewstep.deploy.adapters import Adapter, HeadAdapter, StepsAdapter, extract_features, extractor_of, trained_fit
from fewstep.deploy.estimate import Grouping, estimate
from fewstep.deploy.model import Model
from fewstep.devices import exact_cudnn
from fewstep.errors import DivergenceError, FewstepError, advice, check_count, option
from fewstep.heads.choices import candidates
from fewstep.inputs.format import InputFormat
from fewstep.inputs.support import Support
from fewstep.learners.base import Learner
from fewstep.learners.fitting import FittingLearner
from fewstep.learners.stepping import SteppingLearner
from fewstep.models.blueprint import Blueprint

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Source:
    """What adapting needs from a run or a pretrained backbone. With only a format, the inputs are the features.

    Attributes:
        format: reads the examples.
        blueprint: describes the extractor, for the model's file.
        weights: of a pretrained backbone's body, where there is no learner.
        learner: a run's learner. Adapting may change its settings.
        method: the name of the learner's method.
        head: the one of `ADAPT_HEADS` to use by default, or None to adapt as the learner was trained to.
        steps: the learner's default number of gradient steps.
        with_outputs: builds the learner anew with this number of outputs. None if it makes its output layer per task.
        seen: returns the records of the examples that the run has seen.
    """

    format: InputFormat
    blueprint: Blueprint | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    learner: Learner | None = None
    method: str = ""
    head: str | None = "auto"
    steps: int = 0
    with_outputs: Callable[[int], Learner] | None = None
    seen: Callable[[], Iterable[Seen]] = tuple

    @property
    def name(self) -> str:
        return self.blueprint.backbone if self.blueprint else self.format.name


@exact_cudnn()
def adapt_source(
    source: Source,
    examples: Any,
    labels: Iterable[Any] | None = None,
    *,
    head: str | None = None,
    steps: int | None = None,
    target: str = "",
    classify: bool | None = None,
    device: torch.device | str = "cpu",
) -> Model:
    """Fit a model to labelled examples. `head` is one of `ADAPT_HEADS`, and the rest is as for `fewstep.adapt`."""
    if steps is not None:
        check_count(option("steps"), steps, minimum=0)
    if isinstance(examples, str | os.PathLike) and labels is not None:
        raise FewstepError(
            f"{examples} holds its own labels. Leave out `labels`, or give a list of examples with them."
        )
    support = source.format.read_support(examples, labels, target, classify)
    if classify is not None and classify != (support.target_scale is None):
        predicted = "numbers" if classify else "classes"
        raise FewstepError(f"This run or backbone predicts {predicted}. Leave out {option('classify')}.")
    head = head or source.head
    keeps_outputs = head is None and source.with_outputs is not None
    classes, y = support.targets(source.format.shared_classes if keeps_outputs else ())
    adapters = _adapters(source, support, y, classes, head, steps, torch.device(device))
    return _best_model(source, adapters, support, y, classes)


def _adapters(
    source: Source,
    support: Support,
    y: Tensor,
    classes: Sequence[Hashable] | None,
    head: str | None,
    steps: int | None,
    device: torch.device,
) -> Mapping[str, Adapter]:
    """Return the ways to fit the support set, by their descriptions. The first is the default."""
    learner = source.learner and source.learner.to(device)
    if learner is not None and learner.normalization == "transductive":
        learner.normalization = "support"  # a prediction must not depend on the rest of its batch
    if head is None and isinstance(learner, SteppingLearner):
        shared = source.with_outputs is not None and classes == list(source.format.shared_classes)
        if source.with_outputs is not None and classes is not None:
            learner = _with_outputs(learner, source.with_outputs, len(classes)).to(device)
        steps = source.steps if steps is None else steps
        adapter = StepsAdapter(learner, support, y, steps, balanced=classes is not None and not shared)
        return {f"{source.method} with {steps} steps": adapter}
    if steps is not None and head != "steps":
        text = "%s has no effect on this head. For gradient steps on fixed features, add %s."
        log.warning(text, option("steps"), advice("--method steps", 'method="steps"'))
    if head is None:
        assert isinstance(learner, FittingLearner)
        fits = {source.method: trained_fit(learner.head)}
    else:
        fits = candidates(head, y, steps)
    if learner is not None:
        extractor = extractor_of(learner, support, y)
    else:
        extractor = source.blueprint.build(None, source.weights).to(device) if source.blueprint else nn.Identity()
    features, centred = extract_features(extractor, support, device), head is None and support.centred
    return {name: HeadAdapter(extractor, features, y, fit, centred) for name, fit in fits.items()}


def _with_outputs(learner: SteppingLearner, build: Callable[[int], Learner], count: int) -> SteppingLearner:
    """Give the learner `count` outputs. Training assigned labels at random, so each starts at the mean of the old."""
    if count == len(learner.model.get_parameter("head.bias")):
        return learner
    resized, state = build(count), learner.state_dict()
    assert isinstance(resized, SteppingLearner)
    for name, wanted in resized.state_dict().items():
        if state[name].shape != wanted.shape:
            state[name] = _resized(state[name], wanted.shape)
    resized.load_state_dict(state)
    resized.normalization = learner.normalization
    return resized


def _resized(tensor: Tensor, shape: torch.Size) -> Tensor:
    """Average over the dimensions that change. A matrix from classes to classes averages its diagonal separately."""
    changed = [dimension for dimension, size in enumerate(shape) if tensor.shape[dimension] != size]
    if len(changed) == 2:
        off_diagonal = (tensor.sum() - tensor.trace()) / (tensor.numel() - len(tensor))
        return off_diagonal + (tensor.diagonal().mean() - off_diagonal) * torch.eye(shape[0]).to(tensor)
    return tensor.mean(changed, keepdim=True).expand(shape)


def _best_model(
    source: Source, adapters: Mapping[str, Adapter], support: Support, y: Tensor, classes: Sequence[Hashable] | None
) -> Model:
    """Choose an adapter by cross-validation, fit it to all examples, estimate its score, and calibrate it."""
    grouping = Grouping.of(support, y, source.seen())
    predictors, groups = {name: adapter.predict for name, adapter in adapters.items()}, grouping.groups
    chosen = cross_validation.choose(predictors, y, groups)
    (extractor, head), held = adapters[chosen].fit(), cross_validation.held_out(predictors[chosen], y, groups)
    _check_finite(chosen, *extractor.state_dict().values(), *head.state_dict().values())
    summary: dict[str, Any] = {
        "backbone": source.name,
        "method": chosen,
        "examples": len(y),
        "classes": classes and len(classes),
        "metric": "mse" if classes is None else "accuracy",
        "tested": 0 if held is None else len(held.rows),
        "groups": 0 if held is None else len(held.groups.unique()),
    }
    summary |= {"mean": None, "low": None, "high": None, "baseline": None, "calibrated": False, "suspects": []}
    summary |= {"no_estimate": grouping.why_no_estimate(), "notes": grouping.notes()}
    offset, scale = support.target_offset, support.target_scale or 1.0
    if held is not None:
        _check_finite(chosen, held.outputs)
        nested = cross_validation.nested(predictors, y, groups) if len(predictors) > 1 else None
        summary |= estimate(nested or held, y, groups, scale)
        summary["suspects"] = [
            {
                "input": support.names[row],
                "label": support.labels[row],
                "expected": offset + scale * guess if classes is None else classes[int(guess)],
            }
            for row, guess in cross_validation.suspects(held)
        ]
        if classes is not None:
            scale, summary["calibrated"] = cross_validation.inverse_temperature(held), True
    target: dict[str, Any] = {"classes": classes, "scale": scale, "offset": offset}
    return Model(support.format, extractor.cpu(), [head.cpu()], summary=summary, blueprint=source.blueprint, **target)


def _check_finite(method: str, *tensors: Tensor) -> None:
    if not all(torch.isfinite(tensor).all() for tensor in tensors):
        raise DivergenceError(f"Adapting by {method} diverged on these examples. Use another {option('method')}.")
