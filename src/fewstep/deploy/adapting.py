"""Adapting a source of features to labelled examples."""

import contextlib
import copy
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewstep.data.seen import Seen
from fewstep.deploy.adapters import (
    Adapter,
    StepsAdapter,
    TuningAdapter,
    adapters_of,
    extract_features,
    extractor_of,
    head_adapters,
    trained_fit,
    tuning_examples,
    whole_encoder,
)
from fewstep.deploy.classifier import Classifier
from fewstep.deploy.estimate import Grouping
from fewstep.deploy.known_examples import KnownExamples, can_save
from fewstep.deploy.labelling import one_class_each, read_with_label_sets
from fewstep.deploy.model import Model
from fewstep.deploy.selection import NAMES_NOTE, names_help, select, single_examples_are_apart
from fewstep.devices import exact_cudnn
from fewstep.errors import FewstepError, advice, check_count, option
from fewstep.heads import Head
from fewstep.heads.choices import candidates
from fewstep.inputs.format import InputFormat
from fewstep.inputs.support import Support
from fewstep.learners.base import Learner
from fewstep.learners.fitting import FittingLearner
from fewstep.learners.stepping import SteppingLearner
from fewstep.learners.tuning import TuningLearner
from fewstep.models.adapters import Tunable
from fewstep.models.blueprint import Blueprint
from fewstep.models.sentence_encoder import SentenceEncoder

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


class _Ways(NamedTuple):
    """The ways to fit a support set, by their descriptions. The first is the default."""

    adapters: Mapping[str, Adapter]
    names: Tensor | None = None  # the features of the class names, under the source's extractor
    uses_names: bool = False
    trained_head: Head | None = None
    notes: Sequence[str] = ()


class _Tuning(NamedTuple):
    stack: contextlib.ExitStack  # holds the progress bar
    optional: bool  # the user did not ask for it


@exact_cudnn()
@torch.inference_mode(False)
def adapt_source(
    source: Source,
    examples: Any,
    labels: Iterable[Any] | None = None,
    *,
    head: str | None = None,
    steps: int | None = None,
    tune: bool | None = None,
    target: str = "",
    separator: str | None = None,
    classify: bool | None = None,
    device: torch.device | str = "cpu",
) -> Model:
    """Fit a model to labelled examples. `head` is one of `ADAPT_HEADS`, and the rest is as for `fewstep.adapt`."""
    if steps is not None:
        check_count(option("steps"), steps, minimum=0)
    pretrained = source.blueprint is not None and source.blueprint.architecture is not None
    if tune and not pretrained:
        raise FewstepError(f"Only a pretrained backbone is tuned on the examples. Leave out {option('tune')}.")
    read = partial(source.format.read_support, target=target, classify=classify)
    support = read_with_label_sets(read, examples, labels, separator)
    if classify is not None and classify != (support.target_scale is None):
        predicted = "numbers" if classify else "classes"
        raise FewstepError(f"This run or backbone predicts {predicted}. Leave out {option('classify')}.")
    head = head or source.head
    optional = tune is None and steps is None
    tune = pretrained and _tunes_by_default(source, support, head) if tune is None else tune
    head = head or ("auto" if tune or support.several else None)
    keeps_outputs = head is None and source.with_outputs is not None
    classes, y = support.targets(source.format.shared_classes if keeps_outputs else ())
    copies = support.format.near_copies(support, one_class_each(y))
    run_examples = [part for part in source.seen() if part.split == "train"]
    trained_on = support.format.find_seen(support, run_examples)
    grouping = Grouping(y, copies.groups, torch.from_numpy(trained_on), support.format.noun)
    with contextlib.ExitStack() as work:
        tuning = _Tuning(work, optional) if tune else None
        ways = _ways(source, support, grouping, classes, head, steps, tuning, torch.device(device))
        found = select(ways.adapters, grouping, classes, support.target_scale or 1.0)
    summary, offset = {"backbone": source.name, **found.summary}, support.target_offset
    options: dict[str, Any] = {"summary": summary, "blueprint": source.blueprint, "scale": found.scale}
    if classes is None:
        summary["suspects"] = found.suspects(support.names, support.labels, lambda guess: offset + found.scale * guess)
        return Model(support.format, found.extractor.cpu(), [found.head.cpu()], offset=offset, **options)
    summary["suspects"] = found.suspects(support.names, support.labels, lambda guess: classes[int(guess)])
    summary["notes"] += [*ways.notes, NAMES_NOTE] if ways.uses_names else ways.notes
    summary["tuned"] = tuned = found.adapter.changes_extractor
    names, trained_head = ways.names, ways.trained_head if ways.trained_head and can_save(ways.trained_head) else None
    if tuned and (named := support.format.class_names(classes)):
        names = extract_features(found.extractor, named, torch.device(device))
    familiarity = found.familiarity(grouping)
    known = KnownExamples(
        features=found.adapter.features().flatten(1),
        y=y,
        digests=torch.from_numpy(support.format.digests(support)),
        trained_on=grouping.trained_on | tuned,
        copies=copies.groups,
        copy_keys=copies.keys,
        copy_scale=copies.scale,
        names=names,
        method=source.method if trained_head else head or "auto",
        steps=steps,
        trained_head=trained_head and copy.deepcopy(trained_head).cpu(),
        run_examples=run_examples,
        tuned_distances=familiarity.reference.clone() if tuned and familiarity else None,
        tuned_groups=familiarity.groups if tuned and familiarity else 0,
        tuned_calibration=found.calibration if tuned and head else None,  # after gradient steps, `add` has another head
    )
    options |= {"known": known, "familiarity": familiarity, "classes": classes}
    if support.several:
        options["label_sets"] = {"separator": separator, "at_least_one": bool(y.any(1).all())}
    return Classifier(support.format, found.extractor.cpu(), [found.head.cpu()], **options)


def _tunes_by_default(source: Source, support: Support, head: str | None) -> bool:
    if isinstance(source.learner, TuningLearner) and not source.learner.kept_share:
        return False  # validation preferred the frozen backbone
    if head is None and isinstance(source.learner, SteppingLearner):
        return False
    return not (support.several and source.format.tunes_on_views)


def _ways(
    source: Source,
    support: Support,
    grouping: Grouping,
    classes: Sequence[Hashable] | None,
    head: str | None,
    steps: int | None,
    tuning: _Tuning | None,
    device: torch.device,
) -> _Ways:
    """With `tuning`, the default is to tune the extractor."""
    learner, y = source.learner and source.learner.to(device), grouping.y
    if learner is not None and learner.normalization == "transductive":
        learner.normalization = "support"  # a prediction must not depend on the rest of its batch
    if head is None and isinstance(learner, SteppingLearner):
        shared = source.with_outputs is not None and classes == list(source.format.shared_classes)
        if source.with_outputs is not None and classes is not None:
            learner = _with_outputs(learner, source.with_outputs, len(classes)).to(device)
        steps = source.steps if steps is None else steps
        adapter = StepsAdapter(learner, support, y, steps, balanced=classes is not None and not shared)
        return _Ways({f"{source.method} with {steps} steps": adapter})
    if steps is not None and head != "steps" and tuning is None:
        text = "%s has no effect on this head. For gradient steps on fixed features, add %s."
        log.warning(text, option("steps"), advice("--method steps", 'method="steps"'))
    if head is not None:
        candidates(head, y)  # refuses a head that does not suit the labels, before the slow work
    if learner is not None:
        extractor = extractor_of(learner, support, one_class_each(y))
    else:
        extractor = source.blueprint.build(None, source.weights).to(device) if source.blueprint else nn.Identity()
    features, trained_head = extract_features(extractor, support, device), None
    if head is None:
        assert isinstance(learner, FittingLearner)
        fits, trained_head = {source.method: trained_fit(learner.head)}, learner.head
    else:
        fits = candidates(head, y, steps, support.format.first_head, features[0].numel())
    (default, fit), named = next(iter(fits.items())), support.format.class_names(classes or ())
    names = extract_features(extractor, named, device) if named else None
    used = names if names is not None and names_help(features, names, grouping) else None
    adapters = head_adapters(extractor, features, y, fits, head is None and support.centred, used)
    may_skip = tuning and tuning.optional and support.format.tunes_on_views and not isinstance(learner, TuningLearner)
    if may_skip and single_examples_are_apart(features, y):
        note = f"The backbone was not tuned, since it tells these single {support.format.noun}s apart already."
        return _Ways(adapters, names, used is not None, trained_head, [note])
    if tuning is not None:
        assert isinstance(extractor, Tunable)
        take, members = tuning_examples(support, None if used is None else named, y)
        own_steps = None if head == "steps" else steps
        if isinstance(learner, TuningLearner):
            tuner = adapters_of(learner, take, members, source.steps if own_steps is None else own_steps)
        elif isinstance(extractor, SentenceEncoder):
            if own_steps is not None:
                log.warning("%s has no effect on the tuning of a sentence encoder.", option("steps"))
            tuner = whole_encoder(extractor, take, features if used is None else torch.cat([features, used]), members)
        else:
            tuner = adapters_of(TuningLearner(copy.deepcopy(extractor)), take, members, own_steps)
        tuned = TuningAdapter(tuner, take, len(members), grouping, fit, tuning.stack)
        adapters = {f"tuning and {default}": tuned, default: adapters[default]}
    return _Ways(adapters, names, used is not None, trained_head)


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
