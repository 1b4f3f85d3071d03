"""Building the learner and the trainer that a configuration describes."""

import dataclasses
from collections.abc import Iterable

import torch

from fewstep.data.episode import Episode
from fewstep.errors import FewstepError, option
from fewstep.experiments.config import Config
from fewstep.experiments.settings import OptimizerSettings
from fewstep.inputs.kind import Layout
from fewstep.learners.base import Learner
from fewstep.learners.maml import MAML
from fewstep.learners.tuning import TuningLearner
from fewstep.training.schedules import Schedule, cosine_decay, linear_decay, plateaus, step_decay
from fewstep.training.trainer import Trainer

_PLATEAUS = {
    "metaoptnet": {1 / 3: 0.06, 2 / 3: 0.012, 5 / 6: 0.0024},
    "clustering": {1 / 3: 0.1, 1 / 2: 0.01, 2 / 3: 1e-3, 5 / 6: 1e-4},
}


def build_learner(config: Config, layout: Layout, outputs: int | None = None) -> Learner:
    """A new learner from the run's seed. With `outputs`, it has another number of classes than in training."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.training.seed)
        problem = config.inputs.problem(layout)
        return config.method.build(config.learner, dataclasses.replace(problem, outputs=outputs or problem.outputs))


def build_trainer(config: Config, tasks: Iterable[Episode], layout: Layout, distributed: bool = False) -> Trainer:
    training, outer = config.training, config.optimizer
    return Trainer(
        build_learner(config, layout),
        tasks,
        training.batch_size,
        outer.precision,
        optimizer=outer.optimizer,
        lr=outer.lr,
        preconditioner_lr=training.preconditioner_lr,
        momentum=outer.momentum,
        weight_decay=outer.weight_decay,
        clip=outer.clip or None,
        schedule=build_schedule(outer, training.iterations),
        engine=training.engine,
        chunk_size=outer.chunk_size or None,
        device=training.device,
        distributed=distributed,
    )


def build_schedule(settings: OptimizerSettings, iterations: int) -> Schedule | None:
    if settings.schedule in _PLATEAUS:
        return plateaus(iterations, _PLATEAUS[settings.schedule])
    if settings.schedule in ("cosine", "linear"):
        decay = cosine_decay if settings.schedule == "cosine" else linear_decay
        return decay(iterations, every=settings.decay_every)
    return step_decay(settings.decay_factor, every=settings.decay_every) if settings.schedule == "step" else None


def drop_preconditioner(learner: Learner, name: str) -> None:
    """Have the learner of the method `name` adapt by plain gradient steps."""
    if not isinstance(learner, MAML | TuningLearner) or learner.preconditioner is None:
        raise FewstepError(f"{name} has no preconditioner. Leave out {option('without_preconditioner')}.")
    learner.preconditioner = None
