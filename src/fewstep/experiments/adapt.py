"""`fewstep.adapt`: opens a run or a pretrained backbone, and hands it to `deploy.adapting`."""

import dataclasses
import logging
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewstep.deploy.adapting import Source, adapt_source
from fewstep.deploy.model import Model
from fewstep.errors import FewstepError, advice, check_choice, option
from fewstep.experiments.assembly import blueprint_of, build_learner
from fewstep.experiments.datasets import Layout
from fewstep.experiments.leaks import seen_by
from fewstep.experiments.methods import METHODS
from fewstep.experiments.policies.adapting import adapt_policy
from fewstep.experiments.policies.environment import OwnEnvironment
from fewstep.experiments.run_or_backbone import run_at
from fewstep.experiments.runs import CONFIG, Run
from fewstep.heads.choices import ADAPT_HEADS
from fewstep.inputs.format import InputFormat
from fewstep.inputs.formats import FORMATS
from fewstep.inputs.images.format import ImageFormat
from fewstep.inputs.tables.format import SINUSOID_FORMAT, TableFormat
from fewstep.models.blueprint import Blueprint
from fewstep.models.hub import read_backbone
from fewstep.resizing import CORNERS
from fewstep.training.trainer import usable_device

log = logging.getLogger("fewstep")


def adapt(
    source: str | os.PathLike[str],
    examples: Any,
    labels: Iterable[Any] | None = None,
    *,
    method: str | None = None,
    steps: int | None = None,
    image_size: int | None = None,
    target: str = "",
    classify: bool | None = None,
    device: torch.device | str = "cpu",
    env: OwnEnvironment = None,
) -> Model:
    """Fit a model to labelled examples, in any number per class, and cross-validate it on them.

    The head "auto" starts from a discriminant with shrinkage 1. It also tries shrinkages 0.3 and 3, ridge with three
    penalties, prototypes and, with up to 100 examples, an SVM with two costs. For regression it tries ridge alone. It
    switches only for fewer mistakes and a loss that is lower by two standard errors.

    The estimate in `Model.summary` comes from five folds, or ten for regression, and each fold chooses its own head.
    Near copies are held out together and count as one example. Examples that the run was trained on are never held
    out. An estimate of accuracy, and calibration, need 10 examples that can be held out, from at least half of the
    classes. An estimate of the MSE needs 5.

    Args:
        source: a run's folder, a pretrained backbone's hub name or folder, or "vectors" for ready-made features.
        examples: a path to class folders, a zip, a manifest, a table or an .npz file; or, in memory, what
            `Model.predict` takes. For a run of reinforcement learning it is one task, and the model is a `rl.Policy`.
        labels: any hashable values, or numbers. Without them, examples in memory are (example, label) pairs, such as a
            `Dataset`'s, or rows that hold the target.
        method: "auto", "discriminant", "ridge", "prototypes", "svm" or "steps", for that head on fixed features.
            By default a run adapts as it was trained to, and any other source uses "auto".
        steps: how many gradient steps. By default the run's own number for testing. MAML and Reptile take up to 2,000
            examples.
        image_size: for a backbone, by default its own. A run keeps the size that it was trained at.
        target: the column of labels in a manifest or a table, if it is not the one expected.
        classify: for vectors, whether labels that are numbers are classes (True) or a quantity to predict (False). It
            is needed only where they could be either.
        device: where to compute. The model is returned on the CPU.
        env: for a policy that was trained on the user's own environment: its name again, or its class.
    """
    device, features = usable_device(device), _ready_made(source)
    run = None if features else run_at(source)
    if run is not None and (unfinished := run.unfinished()):
        log.warning("%s", unfinished)
    head = _head(method, run)
    if run is not None and run.config.reinforcement:
        if labels is not None or head or image_size or target or classify is not None or device.type != "cpu":
            raise FewstepError(
                f"A policy adapts to a task by its own method, on the CPU. It takes {option('steps')} and "
                f"{option('env')}."
            )
        return adapt_policy(run, examples, steps, env)
    if env:
        raise FewstepError(f"{source} is not a policy. Leave out {option('env')}.")
    if features and image_size is not None:
        raise FewstepError(f"Ready-made {source} have no image size. Leave out {option('image_size')}.")
    opened = features or (_open_backbone(source, image_size) if run is None else _open_run(run, image_size))
    return adapt_source(
        opened, examples, labels, head=head, steps=steps, target=target, classify=classify, device=device
    )


def _head(method: str | None, run: Run | None) -> str | None:
    """Return the one of `ADAPT_HEADS` that `method` names, or None for the source's default."""
    name = None if method is None else str(method).lower()
    if name is None or (run is not None and name == run.config.method):
        return None
    name = "prototypes" if name == "protonet" else name
    if name in METHODS and name not in ADAPT_HEADS:
        train = advice(f"fewstep train --data … --method {name} --backbone …", f'fewstep.train(method="{name}", …)')
        raise FewstepError(
            f"{name} must be meta-trained first: adapt a run of `{train}`. These need no training: "
            f"{', '.join(ADAPT_HEADS)}."
        )
    check_choice(option("method"), name, ADAPT_HEADS)
    return name


def _ready_made(source: str | os.PathLike[str]) -> Source | None:
    """Return the source for the name of a format whose inputs are features already."""
    if not isinstance(source, str) or source not in FORMATS or FORMATS[source].needs_extractor:
        return None
    if Path(source, CONFIG).exists():
        raise FewstepError(
            f"{source!r} could mean ready-made {source} or the folder of that name. Write ./{source} for the folder, "
            "or else rename it."
        )
    return Source(FORMATS[source]())


def _open_backbone(source: str | os.PathLike[str], image_size: int | None) -> Source:
    backbone = read_backbone(os.fspath(source), image_size)
    size = backbone.architecture.image_size
    blueprint = Blueprint(_portable(source), 0, 3, size, backbone.architecture)
    return Source(ImageFormat(size, 3, resize=backbone.resize), blueprint, backbone.weights)


def _open_run(run: Run, image_size: int | None) -> Source:
    config, layout, method = run.config, run.layout(), METHODS[run.config.method]
    blueprint = blueprint_of(config, layout)
    return Source(
        _format(run, layout, image_size),
        dataclasses.replace(blueprint, backbone=_portable(blueprint.backbone)),
        learner=run.learner()[0],
        method=config.method,
        head=config.head if method.family == "classical" else None,
        steps=config.test_steps,
        with_outputs=None if method.any_ways else partial(build_learner, config, layout),
        seen=partial(seen_by, run),
    )


def _format(run: Run, layout: Layout, image_size: int | None) -> InputFormat:
    config = run.config
    if config.dataset == "sinusoid":
        return SINUSOID_FORMAT
    if layout.schema is not None:
        return TableFormat(layout.schema)
    if image_size not in (None, config.image_size):
        raise FewstepError(
            f"{run.folder} was trained at {config.image_size} px, and keeps to it. Leave out {option('image_size')}."
        )
    resize = layout.resize or (CORNERS if config.varying else None)  # a Meta-Dataset run of format 1 recorded none
    return ImageFormat(config.image_size, config.channels, config.invert, resize)


def _portable(source: str | os.PathLike[str]) -> str:
    """Shorten an absolute path to its folder's name, since the model will leave this machine."""
    return Path(source).name if Path(source).is_absolute() else os.fspath(source)
