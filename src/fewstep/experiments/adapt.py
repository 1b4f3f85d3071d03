"""`fewstep adapt`: from a run or a pretrained backbone, and labelled examples, to a model."""

import dataclasses
import logging
import os
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewstep.deploy.model import Model
from fewstep.devices import exact_cudnn
from fewstep.errors import FewstepError, advice, check_choice, check_count, option
from fewstep.experiments.adapters import (
    HEADS,
    Adapter,
    HeadAdapter,
    StepsAdapter,
    as_trained,
    extract_features,
    extractor_of,
    solvers,
)
from fewstep.experiments.assembly import blueprint_of, build_learner
from fewstep.experiments.config import Config
from fewstep.experiments.datasets import Layout
from fewstep.experiments.finishing import finish
from fewstep.experiments.grouping import Grouping
from fewstep.experiments.methods import METHODS
from fewstep.experiments.policies.adapting import adapt_policy
from fewstep.experiments.policies.environment import OwnEnvironment
from fewstep.experiments.run_or_backbone import run_at
from fewstep.experiments.runs import Run
from fewstep.inputs.format import InputFormat
from fewstep.inputs.images.format import ImageFormat
from fewstep.inputs.support import Support
from fewstep.inputs.tables.format import SINUSOID_FORMAT, TableFormat
from fewstep.learners.fitting import FittingLearner
from fewstep.learners.stepping import SteppingLearner
from fewstep.models.blueprint import Blueprint
from fewstep.models.hub import read_backbone
from fewstep.resizing import CORNERS
from fewstep.training.trainer import usable_device

log = logging.getLogger("fewstep")


@exact_cudnn()
def adapt(
    source: str | os.PathLike[str],
    examples: Any,
    labels: Iterable[Any] | None = None,
    *,
    method: str | None = None,
    steps: int | None = None,
    image_size: int | None = None,
    target: str = "",
    device: torch.device | str = "cpu",
    env: OwnEnvironment = None,
) -> Model:
    """Fit a model to labelled examples, in any number per class, and cross-validate it on them.

    Args:
        source: a run's folder, or a pretrained backbone's hub name or folder.
        examples: a path to class folders, a zip, a manifest or a table; or, in memory, what `Model.predict` takes.
        labels: any hashable values, or numbers. Without them, examples in memory are (image, label) pairs, such as a
            `Dataset`'s, or rows that hold the target.
        method: "auto", "discriminant", "ridge", "prototypes", "svm" or "steps", for that head on fixed features.
            By default a run's own way to adapt, and "auto" for a backbone.
        steps: how many gradient steps. By default the run's own number for testing.
        image_size: for a backbone, by default its own. A run has its own.
        target: the column of answers in a manifest or a table, if it is not the one expected.
        device: where to compute. The model is returned on the CPU.
        env: for a policy that was trained with `--env`: that text again, or the environment's class.

    For a run of reinforcement learning, `examples` is one task, and the model is a `fewstep.rl.Policy`.
    """
    where, run = usable_device(device), run_at(source)
    if run is not None and (unfinished := run.unfinished()):
        log.warning("%s", unfinished)
    if run is not None and run.config.reinforcement:
        if labels is not None or _method(method, run) or image_size or target or where.type != "cpu":
            raise FewstepError(
                f"A policy adapts to a task by its own method, on the CPU. It takes {option('steps')} and "
                f"{option('env')}."
            )
        return adapt_policy(run, examples, steps, env)
    if env:
        raise FewstepError(f"{source} is not a policy. Leave out {option('env')}.")
    if steps is not None:
        check_count("steps", steps, minimum=0)
    method = _method(method, run)
    if run is None:
        backbone = read_backbone(os.fspath(source), image_size)
        size = backbone.architecture.image_size
        support = _read_support(ImageFormat(size, 3, resize=backbone.resize), examples, labels, target)
        classes, y = _targets(support, ())
        blueprint = Blueprint(_name(source), 0, 3, size, backbone.architecture)
        adapters = _heads(blueprint.build(None, backbone.weights).to(where), support, y, method or "auto", steps)
    else:
        layout = run.layout()
        support = _read_support(_inputs(run, layout, image_size), examples, labels, target)
        own_steps = method is None and not METHODS[run.config.method].any_ways
        classes, y = _targets(support, layout.schema.classes if layout.schema and own_steps else ())
        blueprint = blueprint_of(run.config, layout)
        blueprint = dataclasses.replace(blueprint, backbone=_name(blueprint.backbone))
        adapters = _of_run(run, layout, support, y, classes, method, steps, where)
    return finish(adapters, blueprint, support, Grouping.of(support, y, run), classes)


def _method(method: str | None, run: Run | None) -> str | None:
    """One of `HEADS`, or None for the source's own way."""
    name = None if method is None else str(method).lower()
    if name is None or (run is not None and name == run.config.method):
        return None
    name = "prototypes" if name == "protonet" else name
    if name in METHODS and name not in HEADS:
        raise FewstepError(
            f"{name} must be meta-trained first: adapt a run of `fewstep train --data … --method {name} --backbone …`. "
            f"These need no training: {', '.join(HEADS)}."
        )
    check_choice(option("method"), name, HEADS)
    return name


def _name(source: str | os.PathLike[str]) -> str:
    """A folder goes by its name alone, since the model will leave this machine."""
    return Path(source).name if Path(source).is_absolute() else os.fspath(source)


def _inputs(run: Run, layout: Layout, image_size: int | None) -> InputFormat:
    config = run.config
    if config.dataset == "sinusoid":
        return SINUSOID_FORMAT
    if layout.schema is not None:
        return TableFormat(layout.schema)
    if image_size not in (None, config.image_size):
        raise FewstepError(
            f"{run.folder} was trained at {config.image_size} px, and keeps to it. Leave out {option('image_size')}."
        )
    resize = layout.resize or (CORNERS if config.varying else None)
    return ImageFormat(config.image_size, config.channels, config.invert, resize)


def _read_support(inputs: InputFormat, examples: Any, labels: Iterable[Any] | None, target: str) -> Support:
    if isinstance(examples, str | os.PathLike) and labels is not None:
        raise FewstepError(
            f"{examples} holds its own labels. Leave out `labels`, or give a list of examples with them."
        )
    return inputs.read_support(examples, labels, target)


def _targets(support: Support, shared: Sequence[Hashable]) -> tuple[list[Hashable] | None, Tensor]:
    """The classes, and what to fit. Numbers are scaled as in training. `shared` classes are kept if they hold all."""
    if support.target_scale is not None:
        offset, scale = support.target_offset, support.target_scale
        return None, ((torch.tensor(support.labels, dtype=torch.float64) - offset) / scale).float()[:, None]
    classes = list(dict.fromkeys(support.labels))
    if set(classes) <= set(shared):
        classes = list(shared)
    elif all(isinstance(label, str) for label in classes) or all(isinstance(label, int) for label in classes):
        classes.sort()
    if len(classes) < 2:
        raise FewstepError(f"All the examples are of the class {classes[0]!r}. Add at least one other class.")
    number = {label: at for at, label in enumerate(classes)}
    return classes, torch.tensor([number[label] for label in support.labels])


def _heads(extractor: nn.Module, support: Support, y: Tensor, method: str, steps: int | None) -> dict[str, Adapter]:
    if steps is not None and method != "steps":
        _warn_of_idle_steps()
    candidates = solvers(method, y, steps)
    features = extract_features(extractor, support, next(extractor.parameters()).device)
    return {name: HeadAdapter(extractor, features, y, solve) for name, solve in candidates.items()}


def _warn_of_idle_steps() -> None:
    text = "%s has no effect on this head. For gradient steps on fixed features, add %s."
    log.warning(text, option("steps"), advice("--method steps", 'method="steps"'))


def _of_run(
    run: Run,
    layout: Layout,
    support: Support,
    y: Tensor,
    classes: list[Hashable] | None,
    method: str | None,
    steps: int | None,
    device: torch.device,
) -> dict[str, Adapter]:
    config, learner = run.config, run.learner("best", str(device))[0]
    if learner.normalization == "transductive":  # a prediction must not depend on the rest of its batch
        learner.normalization = "support"
    if method is not None or METHODS[config.method].family == "classical":
        return _heads(extractor_of(learner, support, y), support, y, method or config.head, steps)
    centred = config.by_task and config.regression
    if isinstance(learner, FittingLearner):
        if steps is not None:
            _warn_of_idle_steps()
        extractor, solve = extractor_of(learner, support, y), partial(as_trained, learner.head.cpu(), centred)
        return {config.method: HeadAdapter(extractor, extract_features(extractor, support, device), y, solve)}
    assert isinstance(learner, SteppingLearner)
    fixed = not METHODS[config.method].any_ways
    shared = fixed and layout.schema is not None and classes == list(layout.schema.classes)
    if fixed and classes is not None and not shared and (config.by_task or len(classes) != config.ways):
        learner = _with_outputs(learner, config, layout, len(classes)).to(device)
    steps = config.test_steps if steps is None else steps
    balanced = classes is not None and not shared
    return {f"{config.method} with {steps} steps": StepsAdapter(learner, support, y, steps, balanced, centred)}


def _with_outputs(learner: SteppingLearner, config: Config, layout: Layout, count: int) -> SteppingLearner:
    """Training dealt the labels at random, so the rows of the output layer are alike, and each starts at their mean."""
    resized = build_learner(config, layout, outputs=count)
    assert isinstance(resized, SteppingLearner)
    state = learner.state_dict()
    for name, wanted in resized.state_dict().items():
        if state[name].shape != wanted.shape:
            state[name] = _resized(state[name], wanted.shape)
    resized.load_state_dict(state)
    resized.normalization = learner.normalization
    return resized


def _resized(tensor: Tensor, shape: torch.Size) -> Tensor:
    """A preconditioner's matrix from classes to classes keeps its diagonal apart from the rest."""
    changed = [dimension for dimension, size in enumerate(shape) if tensor.shape[dimension] != size]
    if len(changed) == 2:
        off_diagonal = (tensor.sum() - tensor.trace()) / (tensor.numel() - len(tensor))
        return off_diagonal + (tensor.diagonal().mean() - off_diagonal) * torch.eye(shape[0]).to(tensor)
    return tensor.mean(changed, keepdim=True).expand(shape)
