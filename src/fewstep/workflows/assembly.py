"""From a configuration to its learner and trainer."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import nn

from fewstep import measures
from fewstep.data.episode import Episode
from fewstep.heads import SVM, Prototypes, Ridge
from fewstep.heads.base import Head
from fewstep.learners.base import Learner, Loss
from fewstep.learners.classical import Classical
from fewstep.learners.head_learner import HeadLearner
from fewstep.learners.maml import MAML
from fewstep.learners.reptile import Reptile
from fewstep.models.blueprint import Blueprint
from fewstep.models.scaling import SIGNED
from fewstep.preconditioners.approximate_gap import ApproximateGAP
from fewstep.preconditioners.base import Preconditioner
from fewstep.preconditioners.gap import GAP
from fewstep.training.evaluation import ScaledMSE
from fewstep.training.schedules import Schedule, cosine_decay, linear_decay, step_decay
from fewstep.training.trainer import Trainer
from fewstep.workflows.config import Config
from fewstep.workflows.datasets import Layout
from fewstep.workflows.methods import FINE_TUNERS, METHODS


def build_learner(config: Config, layout: Layout, outputs: int | None = None) -> Learner:
    """`outputs` is for a method that takes steps, to adapt to another number of classes than it was trained on."""
    family, schema = METHODS[config.method].family, layout.schema
    loss: Loss = F.mse_loss if config.regression else F.cross_entropy
    if schema is not None and schema.target_scale is not None:
        loss = ScaledMSE(schema.target_scale)
    if family == "head":
        return HeadLearner(_model(config, layout, None), _head(config), loss, normalization=config.normalization)
    if family == "classical":
        regularizers = {"classical-fc": measures.quadruple_fc, "classical-hv": measures.quadruple_hv}
        turns = 4 if config.rotations and schema is None else 1
        return Classical(
            _model(config, layout, layout.classes * turns),
            regularizer=regularizers.get(config.method),
            coefficient=config.coefficient,
            head=FINE_TUNERS[config.head](),
            normalization=config.normalization,
        )
    classes = len(schema.classes) if schema and schema.classes else config.ways
    model = _model(config, layout, outputs or (1 if config.regression else classes))
    if family == "reptile":
        return Reptile(
            model,
            loss,
            config.steps,
            config.inner_lr,
            inner_batch=config.inner_batch,
            clustering=config.coefficient if config.method == "reptile-wc" else 0.0,
            normalization=config.normalization,
        )
    preconditioner = _preconditioner(config)
    return MAML(
        model,
        loss,
        config.steps,
        config.inner_lr,
        preconditioner=preconditioner,
        first_order=config.first_order,
        normalization=config.normalization,
        adapted=config.adapted or None,
        preconditioned=(config.preconditioned or None) if preconditioner is not None else None,
    )


def build_trainer(config: Config, tasks: Iterable[Episode], layout: Layout, distributed: bool = False) -> Trainer:
    return Trainer(
        build_learner(config, layout),
        tasks,
        config.batch_size,
        config.precision,
        optimizer=config.optimizer,
        lr=config.lr,
        preconditioner_lr=config.preconditioner_lr,
        momentum=config.momentum,
        weight_decay=config.weight_decay,
        clip=config.clip or None,
        schedule=_schedule(config),
        engine=config.engine,
        chunk_size=config.chunk_size or None,
        device=config.device,
        distributed=distributed,
    )


def blueprint_of(config: Config, layout: Layout) -> Blueprint:
    if config.dataset in ("sinusoid", "table"):
        return Blueprint("mlp", config.width, layout.schema.width if layout.schema else 1, 1)
    architecture = layout.backbone.architecture if layout.backbone else None
    scaling = layout.start.scaling if layout.start else SIGNED if config.varying and not config.pretrained else None
    return Blueprint(config.backbone, config.width, config.channels, config.image_size, architecture, scaling)


def _model(config: Config, layout: Layout, outputs: int | None) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        given = layout.backbone or layout.start
        return blueprint_of(config, layout).build(outputs, given.weights if given else None, config.blocks)


def _head(config: Config) -> Head:
    if config.method == "ridge":
        return Ridge(config.ridge_penalty, scale=config.logit_scale)
    return (
        SVM(config.svm_c, scale=config.logit_scale) if config.method == "svm" else Prototypes(scale=config.logit_scale)
    )


def _preconditioner(config: Config) -> Preconditioner | None:
    if config.method == "gap":
        return GAP(gradient=config.gradient, tau=config.tau, mode=config.mode)
    return ApproximateGAP(mode=config.mode) if config.method == "approx-gap" else None


def _schedule(config: Config) -> Schedule | None:
    if config.schedule in ("cosine", "linear"):
        decay = cosine_decay if config.schedule == "cosine" else linear_decay
        return decay(config.iterations, every=config.decay_every)
    return step_decay(config.decay_factor, every=config.decay_every) if config.schedule == "step" else None
