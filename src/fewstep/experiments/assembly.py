"""From a configuration to its learner and trainer."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import nn

from fewstep import measures
from fewstep.data.episode import Episode
from fewstep.experiments.config import Config
from fewstep.experiments.datasets import Layout
from fewstep.experiments.maml_family import build_maml
from fewstep.experiments.methods import FINE_TUNERS, METHODS
from fewstep.heads import SVM, Prototypes, Ridge, RidgeMixture
from fewstep.heads.base import Head
from fewstep.learners.base import Learner, Loss
from fewstep.learners.classical import Classical
from fewstep.learners.head_learner import HeadLearner
from fewstep.learners.reptile import Reptile
from fewstep.models.blueprint import Blueprint
from fewstep.models.policy_network import PolicyNetwork
from fewstep.models.scaling import IMAGENET, SIGNED, Scaling
from fewstep.training.evaluation import ScaledMSE
from fewstep.training.schedules import Schedule, cosine_decay, linear_decay, plateaus, step_decay
from fewstep.training.trainer import Trainer

_PLATEAUS = {
    "metaoptnet": {1 / 3: 0.06, 2 / 3: 0.012, 5 / 6: 0.0024},
    "clustering": {1 / 3: 0.1, 1 / 2: 0.01, 2 / 3: 1e-3, 5 / 6: 1e-4},
}


def build_learner(config: Config, layout: Layout, outputs: int | None = None) -> Learner:
    """`outputs` is for a method that takes steps, to adapt to another number of classes than it was trained on."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return _learner(config, layout, outputs)


def _learner(config: Config, layout: Layout, outputs: int | None) -> Learner:
    if layout.spaces is not None:
        network = PolicyNetwork(layout.spaces, config.width, config.depth)
        return build_maml(config, network, network.ratio_loss if config.inner_loss == "ratio" else network.log_loss)
    family, schema = METHODS[config.method].family, layout.schema
    loss: Loss = F.mse_loss if config.regression else F.cross_entropy
    if schema is not None and schema.target_scale is not None:
        loss = ScaledMSE(schema.target_scale)
    if family == "head":
        model = _model(config, layout, None)
        return HeadLearner(model, _head(config, layout), loss, normalization=config.normalization)
    if METHODS[config.method].head != "learned":
        return build_maml(config, _model(config, layout, None), loss)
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
    return build_maml(config, model, loss)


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
        return Blueprint("mlp", config.width, layout.schema.width if layout.schema else 1, 1, depth=config.depth)
    architecture = layout.backbone.architecture if layout.backbone else None
    scaling = _scaling(config, layout)
    return Blueprint(
        config.backbone, config.width, config.channels, config.image_size, architecture, scaling, config.depth
    )


def _scaling(config: Config, layout: Layout) -> Scaling | None:
    if layout.start:
        return layout.start.scaling
    if config.pretrained:  # it has its own
        return None
    if config.standardize:
        return IMAGENET
    return SIGNED if config.varying else None


def _model(config: Config, layout: Layout, outputs: int | None) -> nn.Module:
    given = layout.backbone or layout.start
    return blueprint_of(config, layout).build(outputs, given.weights if given else None, config.blocks)


def _head(config: Config, layout: Layout) -> Head:
    if config.method == "ridge-mixture":
        features = _model(config, layout, 1).get_parameter("head.weight").shape[1]
        return RidgeMixture(features, config.experts, penalty=config.ridge_penalty, scale=config.logit_scale)
    if config.method == "ridge":
        return Ridge(config.ridge_penalty, scale=config.logit_scale)
    return (
        SVM(config.svm_c, scale=config.logit_scale) if config.method == "svm" else Prototypes(scale=config.logit_scale)
    )


def _schedule(config: Config) -> Schedule | None:
    if config.schedule in _PLATEAUS:
        return plateaus(config.iterations, _PLATEAUS[config.schedule])
    if config.schedule in ("cosine", "linear"):
        decay = cosine_decay if config.schedule == "cosine" else linear_decay
        return decay(config.iterations, every=config.decay_every)
    return step_decay(config.decay_factor, every=config.decay_every) if config.schedule == "step" else None
