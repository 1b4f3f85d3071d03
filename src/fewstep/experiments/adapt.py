"""`fewstep.adapt`: opens a run or a pretrained backbone, and hands it to `deploy.adapting`."""

import copy
import dataclasses
import logging
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewstep.deploy.adapting import Source, adapt_source
from fewstep.deploy.classifier import Classifier
from fewstep.deploy.grouped import GroupedModel
from fewstep.deploy.loading import load
from fewstep.deploy.model import Model
from fewstep.deploy.overwriting import is_model
from fewstep.errors import FewstepError, advice, check_choice, did_you_mean, option
from fewstep.experiments.build import build_learner
from fewstep.experiments.leaks import seen_by
from fewstep.experiments.methods import METHODS
from fewstep.experiments.prior_runs import read_final
from fewstep.experiments.reinforcement.adapt import adapt_policy
from fewstep.experiments.reinforcement.tasks import OwnEnvironment
from fewstep.experiments.run import CONFIG, Run, is_published_model, open_run
from fewstep.heads.choices import ADAPT_HEADS
from fewstep.inputs.registry import FORMATS, KINDS
from fewstep.inputs.tables.format import TableFormat
from fewstep.inputs.tables.grouped_format import GroupedFormat
from fewstep.models.blueprint import Blueprint
from fewstep.models.hub_files import is_hub_name
from fewstep.training.trainer import usable_device

log = logging.getLogger("fewstep")


def adapt(
    source: str | os.PathLike[str] | Model,
    examples: Any,
    labels: Iterable[Any] | None = None,
    *,
    method: Any = None,
    steps: int | None = None,
    tune: bool | None = None,
    image_size: int | None = None,
    text: str = "",
    target: str = "",
    separator: str | None = None,
    classify: bool | None = None,
    device: torch.device | str = "cpu",
    env: OwnEnvironment = None,
) -> Model:
    """Fit a model to labelled examples, in any number per class, and cross-validate it on them.

    The head "auto" starts from a discriminant, or for text and vectors from logistic regression. It also tries
    other shrinkages, ridge, prototypes and, with up to 100 examples, an SVM. For regression it tries ridge
    alone. It switches only for fewer mistakes and a loss that is lower by two standard errors. A pretrained backbone is
    tuned first, and that same rule decides between the tuned one and the frozen one.

    The estimate in `Model.summary` comes from five folds, or ten for regression, and each fold chooses its own head.
    Near copies are held out together and count as one example. Examples that the run was trained on are never held
    out. Tuning is repeated for each fold, until 100 photos or 300 texts have been held out. An estimate of accuracy,
    and calibration, need 10 examples that can be held out, from at least half of the classes. One of the MSE needs 5.

    A table's Gaussian process is different. It takes rows of any number of groups, and returns a `GroupedModel`, whose
    estimate comes from the run's held-out groups.

    Args:
        source: a run's folder, a pretrained backbone's hub name or folder, "vectors" for ready-made features, or an
            adapted model or its file, to add examples to.
        examples: a path to class folders, a zip, a manifest, a table, JSON Lines or an .npz file; or, in memory, what
            `Model.predict` takes. For a run of reinforcement learning it is one task, and the model is a `rl.Policy`.
        labels: any hashable values, numbers, or a list of labels for each example. Without them, examples in memory
            are (example, label) pairs, such as a `Dataset`'s, or rows that hold the target.
        method: "auto", "discriminant", "logistic", "ridge", "prototypes", "svm" or "steps", for that head. By default
            a run adapts as it was trained to, and any other source uses "auto". A run of your own rule needs that
            rule again here: its class, or "FILE.py:CLASS".
        steps: how many gradient steps. By default the run's own number for testing, or 15 to tune on photos.
            MAML and Reptile take up to 2,000 examples.
        tune: False keeps a pretrained backbone frozen. By default it is tuned, unless its run takes steps on whole
            blocks, or photos have several labels, or it tells single photos of the classes apart already.
        image_size: for a backbone, by default its own. A run keeps the size that it was trained at.
        text: the column of texts, if it is not the one expected.
        target: the column of labels, likewise.
        separator: what stands between the labels of one example, such as ";". With "", every label is one class.
        classify: for vectors, whether labels that are numbers are classes (True) or a quantity to predict (False). It
            is needed only where they could be either.
        device: where to compute. The model is returned on the CPU.
        env: for a policy that was trained on the user's own environment: its name again, or its class.
    """
    device = usable_device(device)
    if isinstance(source, Model) or (Path(source).is_file() and is_model(Path(source))):
        model = source if isinstance(source, Model) else load(source)
        if (method, steps, tune or None, image_size, env) != (None,) * 5 or classify is False:
            raise FewstepError(
                f"Examples are added to a model as it is. Of the options, only {option('target')}, {option('text')} "
                f"and {option('separator')} apply."
            )
        if isinstance(model, Classifier):
            placed = model if device.type == "cpu" else copy.deepcopy(model).to(device)
            return placed.add(examples, labels, text=text, target=target, separator=separator)
        return model.add(examples, labels, target=target)
    features = _ready_made(source)
    run = None if features else _run_at(source)
    if run is not None and (unfinished := run.unfinished()):
        log.warning("%s", unfinished)
    if run is not None and method is not None and (not isinstance(method, str) or ":" in method):
        run, method = run.with_rule(method), None
    head = _head(method, run)
    if run is not None and run.config.inputs.reinforcement:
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
    if run is not None and run.config.fits_prior:
        final = read_final(run)
        if head is None and not (tune or text or separator) and classify in (None, bool(final.schema.classes)):
            if steps is not None:
                log.warning("%s has no effect on a Gaussian process.", option("steps"))
            population = GroupedModel.of_population(GroupedFormat(final.schema), final.ensemble, final.held_out)
            return population.add(examples, labels, target=target)
        features = Source(TableFormat(final.schema), seen=partial(seen_by, run))
    opened = features or (_open_backbone(source, image_size) if run is None else _open_run(run, image_size))
    opened = dataclasses.replace(opened, format=opened.format.with_text_column(text)) if text else opened
    options: dict[str, Any] = {"tune": tune, "target": target, "separator": separator, "classify": classify}
    return adapt_source(opened, examples, labels, head=head, steps=steps, device=device, **options)


def _head(method: str | None, run: Run | None) -> str | None:
    """Return the one of `ADAPT_HEADS` that `method` names, or None for the source's default."""
    name = None if method is None else str(method).lower()
    if name is None or (run is not None and name == run.config.method.name):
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


def _run_at(source: str | os.PathLike[str]) -> Run | None:
    """Return the run, or None for a backbone. A path that does not exist is refused here, before the hub is asked."""
    path, train = Path(source), advice("fewstep train", "fewstep.train")
    if path.is_dir():
        return None if is_published_model(path) else open_run(path)
    if path.exists() or not is_hub_name(os.fspath(source)):
        raise FewstepError(
            f"{path} is not a folder. Give a run made by `{train}`, or a pretrained backbone's folder or hub name, "
            "such as facebook/dinov2-small."
        )
    # runs/omniglot has the form of a hub name. It is a path if runs/ exists, unless that folder keeps published models.
    neighbours = [file.parent for file in path.parent.glob(f"*/{CONFIG}")]
    runs = [folder.name for folder in neighbours if not is_published_model(folder)]
    if "@" in os.fspath(source) or not path.parent.is_dir() or (neighbours and not runs):
        return None
    remedy = f"Give a run made by `{train}`, or for a published model of that name {path.as_posix()}@main."
    if runs:
        remedy = did_you_mean(path.name, runs).strip() or f"It has {len(runs):,} run(s), such as {min(runs)!r}."
    raise FewstepError(f"The folder {path.parent} has no run {path.name!r}. {remedy}")


def _open_backbone(source: str | os.PathLike[str], image_size: int | None) -> Source:
    opened = next(found for kind in KINDS if (found := kind.open_pretrained(os.fspath(source), image_size)))
    return Source(opened.format, _portable(opened.blueprint), opened.weights)


def _open_run(run: Run, image_size: int | None) -> Source:
    config, layout, method = run.config, run.layout(), run.config.method
    if image_size not in (None, trained := config.in_effect().get("image_size", image_size)):
        raise FewstepError(
            f"{run.folder} was trained at {trained} px, and keeps to it. Leave out {option('image_size')}."
        )
    blueprint = _portable(config.inputs.blueprint(layout))
    if config.in_effect().get("class_probabilities"):
        blueprint = dataclasses.replace(blueprint, training_classes=layout.classes)
    return Source(
        config.inputs.input_format(layout),
        blueprint,
        learner=run.learner()[0],
        method=method.name,
        head={"classical": config.learner.head, "tuning": "auto"}.get(method.family),
        steps=config.learner.test_steps,
        with_outputs=None if method.any_ways else partial(build_learner, config, layout),
        seen=partial(seen_by, run),
    )


def _portable(blueprint: Blueprint) -> Blueprint:
    """Shorten a backbone's absolute path to its folder's name, since the model will leave this machine."""
    path = Path(blueprint.backbone)
    return dataclasses.replace(blueprint, backbone=path.name) if path.is_absolute() else blueprint
