"""From a configuration to its tasks, learner and trainer."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from fewstep.data import ImageSet, SinusoidTasks, omniglot
from fewstep.data.episode import Episode
from fewstep.data.stream import Split, TaskStream
from fewstep.errors import FewstepError
from fewstep.learners.maml import MAML
from fewstep.models import MLP, Conv4
from fewstep.preconditioners.approximate_gap import ApproximateGAP
from fewstep.preconditioners.base import Preconditioner
from fewstep.preconditioners.gap import GAP
from fewstep.training.schedules import Schedule, cosine_decay, step_decay
from fewstep.training.trainer import Trainer
from fewstep.workflows.config import Config

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Data:
    config: Config
    images: ImageSet | None

    def tasks(self, split: Split) -> TaskStream:
        """Only the training tasks depend on the seed or are augmented."""
        config, training = self.config, split == "train"
        queries, seed = (config.queries, config.seed) if training else (config.test_queries, 0)
        if self.images is None:
            return SinusoidTasks(split, shots=config.shots, queries=queries, seed=seed)
        return self.images.tasks(
            split,
            ways=config.ways,
            shots=config.shots,
            queries=queries,
            seed=seed,
            rotations=training and config.rotations,
            flips=training and config.flips,
        )


def load_data(config: Config) -> Data:
    if config.dataset == "sinusoid":
        return Data(config, None)
    if not config.data and config.dataset != "omniglot":
        raise FewstepError("This recipe needs images. Give a folder of class folders, or a zip of one, with --data.")
    path = Path(config.data) if config.data else omniglot.download()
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


def build_learner(config: Config) -> MAML:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = _model(config)
    preconditioner = _preconditioner(config)
    return MAML(
        model,
        loss=F.mse_loss if config.dataset == "sinusoid" else F.cross_entropy,
        steps=config.steps,
        lr=config.inner_lr,
        preconditioner=preconditioner,
        first_order=config.first_order,
        normalization=config.normalization,
        adapted=config.adapted or None,
        preconditioned=(config.preconditioned or None) if preconditioner is not None else None,
    )


def build_trainer(config: Config, tasks: Iterable[Episode]) -> Trainer:
    return Trainer(
        build_learner(config),
        tasks,
        config.batch_size,
        lr=config.lr,
        preconditioner_lr=config.preconditioner_lr,
        clip=config.clip or None,
        schedule=_schedule(config),
        engine=config.engine,
        chunk_size=config.chunk_size or None,
        device=config.device,
    )


def _model(config: Config) -> nn.Module:
    if config.backbone == "conv4":
        return Conv4(config.channels, config.ways, image_size=config.image_size, width=config.width)
    sizes = (1, 1) if config.dataset == "sinusoid" else (config.channels * config.image_size**2, config.ways)
    return MLP(*sizes, hidden=(config.width, config.width))


def _preconditioner(config: Config) -> Preconditioner | None:
    if config.method == "gap":
        return GAP(gradient=config.gradient, tau=config.tau, mode=config.mode)
    return ApproximateGAP(mode=config.mode) if config.method == "approx-gap" else None


def _schedule(config: Config) -> Schedule | None:
    if config.schedule == "cosine":
        return cosine_decay(config.iterations, every=config.decay_every)
    return step_decay(config.decay_factor, every=config.decay_every) if config.schedule == "step" else None
