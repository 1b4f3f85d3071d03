"""From a configuration to its tasks, learner and trainer."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from fewstep import measures
from fewstep.data import ImageSet, SinusoidTasks, cifar, omniglot
from fewstep.data.episode import Episode
from fewstep.data.stream import Split, TaskStream
from fewstep.errors import FewstepError
from fewstep.heads import SVM, Prototypes, Ridge
from fewstep.heads.base import Head
from fewstep.learners.base import Learner
from fewstep.learners.classical import Classical
from fewstep.learners.head_learner import HeadLearner
from fewstep.learners.maml import MAML
from fewstep.learners.reptile import Reptile
from fewstep.models import MLP, R2D2, Conv4, ResNet12
from fewstep.preconditioners.approximate_gap import ApproximateGAP
from fewstep.preconditioners.base import Preconditioner
from fewstep.preconditioners.gap import GAP
from fewstep.training.schedules import Schedule, cosine_decay, linear_decay, step_decay
from fewstep.training.trainer import Trainer
from fewstep.workflows.config import Config
from fewstep.workflows.methods import FINE_TUNERS, METHODS

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Data:
    config: Config
    images: ImageSet | None

    def tasks(self, split: Split) -> TaskStream:
        """Only the training tasks depend on the seed or are augmented."""
        config = self.config
        if split != "train":
            if self.images is None:
                return SinusoidTasks(split, shots=config.shots, queries=config.test_queries)
            return self.images.tasks(split, ways=config.ways, shots=config.shots, queries=config.test_queries)
        shots = config.train_shots or config.shots
        if self.images is None:
            return SinusoidTasks(split, shots=shots, queries=config.queries, seed=config.seed)
        draw = self.images.batches if METHODS[config.method].family == "classical" else self.images.tasks
        return draw(
            split,
            ways=config.train_ways or config.ways,
            shots=shots,
            queries=config.queries,
            seed=config.seed,
            rotations=config.rotations,
            flips=config.flips,
            crop=config.crop,
            jitter=config.jitter,
        )

    @property
    def training_classes(self) -> int:
        return 0 if self.images is None else len(self.images.split["train"])


def load_data(config: Config) -> Data:
    if config.dataset == "sinusoid":
        return Data(config, None)
    if not config.data and config.dataset == "images":
        raise FewstepError("This recipe needs images. Give a folder of class folders, or a zip of one, with --data.")
    download = omniglot.download if config.dataset == "omniglot" else cifar.download
    path = Path(config.data) if config.data else download()
    if config.dataset == "cifar-fs" or config.dataset == "fc100":
        if images := ImageSet._cifar(path, config.dataset, config.image_size, config.channels, config.invert):
            return Data(config, images)
        log.warning("%s is not CIFAR-100. It is read as class folders, with this recipe's preparation.", config.data)
    if config.dataset == "omniglot" and path.exists() and not omniglot.find(path):
        log.warning("%s is not Omniglot. It is read as class folders, with this recipe's preparation.", config.data)
    images = ImageSet.read(
        path,
        size=config.image_size,
        channels=config.channels,
        invert=config.invert,
        split_seed=config.split_seed,
        held_out=config.ways,
    )
    return Data(config, images)


def build_learner(config: Config, training_classes: int = 0) -> Learner:
    """`training_classes` counts those of the data, before rotations. Only classical training needs it."""
    family, regression = METHODS[config.method].family, config.dataset == "sinusoid"
    loss = F.mse_loss if regression else F.cross_entropy
    if family == "head":
        return HeadLearner(_model(config, None), _head(config), loss, normalization=config.normalization)
    if family == "classical":
        regularizers = {"classical-fc": measures.quadruple_fc, "classical-hv": measures.quadruple_hv}
        return Classical(
            _model(config, training_classes * (4 if config.rotations else 1)),
            regularizer=regularizers.get(config.method),
            coefficient=config.coefficient,
            head=FINE_TUNERS[config.head](),
            normalization=config.normalization,
        )
    model = _model(config, 1 if regression else config.ways)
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


def build_trainer(config: Config, tasks: Iterable[Episode], training_classes: int = 0) -> Trainer:
    return Trainer(
        build_learner(config, training_classes),
        tasks,
        config.batch_size,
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
    )


def _model(config: Config, outputs: int | None) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if config.backbone == "mlp":
            inputs = 1 if config.dataset == "sinusoid" else config.channels * config.image_size**2
            return MLP(inputs, outputs, hidden=(config.width, config.width))
        backbone = {"conv4": Conv4, "r2d2": R2D2, "resnet12": ResNet12}[config.backbone]
        return backbone(config.channels, outputs, image_size=config.image_size, width=config.width)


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
