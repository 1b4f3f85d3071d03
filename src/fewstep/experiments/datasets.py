"""From a configuration to its data and tasks."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fewstep.analysis.sources import BySource
from fewstep.analysis.uncertainty import estimate
from fewstep.data import ImageSet, SinusoidTasks
from fewstep.data.benchmarks import cifar, finding, omniglot
from fewstep.data.class_tasks import Pool
from fewstep.data.groups import Groups
from fewstep.data.meta_dataset.finding import has_records
from fewstep.data.meta_dataset.mixture import Mixture
from fewstep.data.seen import LeftOut
from fewstep.data.stream import SPLITS, Split, TaskStream
from fewstep.data.tables.schema import Schema
from fewstep.data.tables.table_set import Roles, TableSet
from fewstep.data.tables.table_tasks import TableTasks
from fewstep.errors import FewstepError
from fewstep.experiments.config import Config
from fewstep.experiments.frozen import FrozenPool
from fewstep.experiments.methods import METHODS
from fewstep.experiments.mixtures import load_mixture, mixture_tasks
from fewstep.models.actions import Spaces
from fewstep.models.blueprint import Start
from fewstep.models.hub import Backbone, read_backbone
from fewstep.resizing import CORNERS, SQUARE, Resize
from fewstep.training.evaluation import Score, TaskScores

log = logging.getLogger("fewstep")


@dataclass(frozen=True)
class Layout:
    """What a learner's shape takes from the data and the hub, beyond its configuration."""

    classes: int = 0  # for training, before rotations
    schema: Schema | None = None
    backbone: Backbone | None = None
    start: Start | None = None
    spaces: Spaces | None = None  # of a policy
    resize: Resize | None = None  # of images. A run of format version 1 has none


@dataclass(frozen=True)
class Data:
    config: Config
    groups: Groups | None  # None for sinusoids and environments
    backbone: Backbone | None = None
    start: Start | None = None
    spaces: Spaces | None = None  # of a policy
    resize: Resize | None = None
    left_out: Mapping[Split, LeftOut] = field(default_factory=dict)  # of `groups`, because the model has seen it
    kept_in: Mapping[Split, LeftOut] = field(default_factory=dict)  # the same, where an old run keeps its tasks
    own: bool = True  # a run is tested on the data that it was trained on, not on other data

    @property
    def layout(self) -> Layout:
        classes = 0 if self.groups is None else len(self.groups.split["train"])
        schema = self.groups.schema if isinstance(self.groups, TableSet) else None
        return Layout(classes, schema, self.backbone, self.start, self.spaces, self.resize)

    def tasks(self, split: Split, pixels: bool = False) -> TaskStream:
        """Only the training tasks depend on the seed or are augmented.

        Under a pretrained backbone, examples are its trunk's outputs unless they are augmented or `pixels` is asked.
        """
        if isinstance(self.groups, Mixture):
            return mixture_tasks(self.groups, self.config, split)
        config, family = self.config, METHODS[self.config.method].family
        ways, shots, queries, seed = config.ways, config.shots, config.test_queries, 0
        if split == "train":
            ways, shots, queries, seed = (
                config.train_ways or ways,
                config.train_shots or shots,
                config.queries,
                config.seed,
            )
        if self.groups is None:
            return SinusoidTasks(split, shots=shots, queries=queries, seed=seed)
        if isinstance(self.groups, TableSet) and config.by_task:
            return self.groups.tasks_by_group(
                split, shots, queries, seed, config.classify and METHODS[config.method].any_ways
            )
        draw = self.groups.class_batches if (split, family) == ("train", "classical") else self.groups.class_tasks
        return draw(self.pool(split, pixels), split, ways, shots, queries, seed, config.uneven)

    def pool(self, split: Split, pixels: bool = False) -> Pool:
        assert self.groups is not None
        if not isinstance(self.groups, ImageSet):
            return self.groups.pool(split)
        config = self.config
        changes = {name: getattr(config, name) for name in ("rotations", "flips", "crop", "jitter") if split == "train"}
        if self.backbone is None or pixels or any(changes.values()):
            return self.groups.pool(split, **changes)
        return FrozenPool.of(self.groups, split, self.backbone, config.blocks, config.device)

    def tested_on(self) -> object:
        """Equal for two runs on one data set if their test tasks draw from the same examples."""
        left_out = self.left_out.get("test")
        return self.groups and (tuple(self.groups.split["test"]), repr(left_out.examples if left_out else {}))

    def task_count(self, episodes: int, split: Split = "test") -> int | None:
        """How many of a table's tasks so many held-out episodes are from."""
        tasks = self.tasks(split) if self.config.by_task else None
        return min(episodes, len(tasks.names)) if isinstance(tasks, TableTasks) else None

    def independent(self, values: Sequence[float], split: Split = "test") -> list[float]:
        """Scores that an interval can be taken over. One patient's episodes are not independent, and are pooled."""
        count = self.task_count(len(values), split) or 0
        return [float(np.mean(values[first::count])) for first in range(count)] if count > 1 else list(values)

    def by_source(self, scores: TaskScores, split: Split = "test") -> BySource | None:
        if not isinstance(self.groups, Mixture):
            return None
        return BySource.of(scores, list(self.groups.by_source(split)), self.groups.seen)

    def summary(self, scores: TaskScores, split: Split = "test") -> Score:
        if (sources := self.by_source(scores, split)) and (mean := sources.mean()):
            return mean
        if not self.config.by_task:
            return scores.summary()
        return dataclasses.replace(scores.summary(), **vars(estimate([self.independent(scores.values, split)])))


def roles_of(config: Config) -> Roles:
    return Roles(config.target, config.task, config.ignore, config.categorical, config.classify)


def load_data(config: Config, layout: Layout | None = None, wanted: Sequence[Split] = SPLITS) -> Data:
    """`layout` is a run's own, whose scaling and backbone stay as they are whatever the data and the hub now hold.

    Where a benchmark has files for each split, only those of the `wanted` are read.
    """
    if config.dataset == "sinusoid":
        return Data(config, None)
    if config.dataset == "table":
        if not config.data:
            raise FewstepError("This recipe needs a table. Give a CSV, TSV or Parquet file with --data.")
        schema = layout.schema if layout else None
        return Data(config, TableSet(Path(config.data), roles_of(config), config.split_seed, config.ways, schema))
    backbone = (
        layout.backbone if layout else read_backbone(config.backbone, config.image_size) if config.pretrained else None
    )
    resize = layout.resize if layout else backbone.resize if backbone else CORNERS if config.varying else SQUARE
    if config.varying:
        return Data(config, load_mixture(config, resize), backbone, resize=resize)
    images = _images(config, wanted, resize)
    return Data(config, images, backbone, resize=images.resize)


def _images(config: Config, wanted: Sequence[Split], resize: Resize | None) -> ImageSet:
    if not config.data and config.dataset == "images":
        raise FewstepError("This recipe needs images. Give a folder of class folders, or a zip of one, with --data.")
    download = omniglot.download if config.dataset == "omniglot" else cifar.download
    path = Path(config.data) if config.data else download()
    if has_records(path):
        raise FewstepError(
            f"{path} holds Meta-Dataset's records, which need a run of the recipe meta-dataset. Use that."
        )
    if reader := finding.find(path):
        return ImageSet.from_benchmark(reader, wanted, config.image_size, config.channels, config.invert, resize)
    if config.dataset == "cifar-fs" or config.dataset == "fc100":
        if images := ImageSet.from_cifar(
            path, config.dataset, config.image_size, config.channels, config.invert, resize
        ):
            return images
        log.warning("%s is not CIFAR-100. It is read as class folders, with this recipe's preparation.", config.data)
    if config.dataset == "omniglot" and path.exists() and not omniglot.find(path):
        log.warning("%s is not Omniglot. It is read as class folders, with this recipe's preparation.", config.data)
    return ImageSet.read(
        path,
        size=config.image_size,
        channels=config.channels,
        invert=config.invert,
        split_seed=config.split_seed,
        held_out=config.ways,
        target=config.target,
        resize=resize,
    )
