"""A run's data: its tasks, and how their scores add up."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fewstep.analysis.sources import BySource
from fewstep.analysis.uncertainty import estimate
from fewstep.data.class_tasks import Pool
from fewstep.data.groups import Groups
from fewstep.data.seen import LeftOut
from fewstep.data.stream import SPLITS, Split, TaskStream
from fewstep.errors import option
from fewstep.experiments.config import Config
from fewstep.inputs.kind import Layout, Sampling
from fewstep.training.distributed.process_group import ProcessGroup
from fewstep.training.evaluation import Score, TaskScores

_LOCAL = ("data", "device", "env")  # settings that may differ between the machines of one job


@dataclass(frozen=True)
class Data:
    config: Config
    groups: Groups | None = None  # None where tasks are generated
    base_layout: Layout = field(default_factory=Layout)  # without the number of classes, which follows the split
    left_out: Mapping[Split, LeftOut] = field(default_factory=dict)  # of `groups`, because the model has seen it
    kept_in: Mapping[Split, LeftOut] = field(default_factory=dict)  # the same, where an old run keeps its tasks
    own: bool = True  # a run is tested on the data that it was trained on, not on other data

    @property
    def layout(self) -> Layout:
        return dataclasses.replace(self.base_layout, classes=len(self.groups.split["train"]) if self.groups else 0)

    def tasks(self, split: Split, raw: bool = False, in_order: bool = False) -> TaskStream:
        """The tasks of a split. The options are those of `Sampling`."""
        return self.config.inputs.tasks(self.groups, self.layout, split, self._sampling(raw, in_order))

    def pool(self, split: Split) -> Pool:
        assert self.groups is not None
        return self.config.inputs.pool(self.groups, self.layout, split, self._sampling(raw=False))

    def tested_on(self) -> object:
        """A value that is equal for two runs on one data set if their test tasks draw from the same examples."""
        left_out = self.left_out.get("test")
        return self.groups and (tuple(self.groups.split["test"]), repr(left_out.examples if left_out else {}))

    def count_groups(self, episodes: int, split: Split = "test") -> int | None:
        """How many patients or machines so many held-out episodes come from, if episodes come from such groups."""
        count = self.config.inputs.count_groups(lambda: self.tasks(split))
        return count and min(episodes, count)

    def independent(self, values: Sequence[float], split: Split = "test") -> list[float]:
        """Scores that an interval can be taken over. One patient's episodes are not independent, and are averaged."""
        count = self.count_groups(len(values), split) or 0
        return [float(np.mean(values[first::count])) for first in range(count)] if count > 1 else list(values)

    def by_source(self, scores: TaskScores, split: Split = "test") -> BySource | None:
        if (sources := self.config.inputs.sources(self.groups, split)) is None:
            return None
        return BySource.of(scores, list(sources), {name for name, seen in sources.items() if seen})

    def summary(self, scores: TaskScores, split: Split = "test") -> Score:
        if (sources := self.by_source(scores, split)) and (mean := sources.mean()):
            return mean
        if self.count_groups(len(scores.values), split) is None:
            return scores.summary()
        return dataclasses.replace(scores.summary(), **vars(estimate([self.independent(scores.values, split)])))

    def check_same_job(self, processes: ProcessGroup) -> None:
        """Check that every process of a job was given the same settings and the same data."""
        if processes.size == 1:
            return
        values = self.config.values | {"method": self.config.method.name}
        settings = {option(name): value for name, value in values.items() if name not in _LOCAL}
        processes.check_same(settings, "Give the same command on every machine.")
        if self.groups is not None:
            contents = repr((sorted(self.groups.split.items()), sorted(self.groups.fingerprints().items())))
            digest = hashlib.sha256(contents.encode()).hexdigest()[:12]
            processes.check_same(
                {"the data's hash": digest}, f"Give every machine the same data with {option('data')}."
            )

    def _sampling(self, raw: bool, in_order: bool = False) -> Sampling:
        method, training = self.config.method, self.config.training
        return Sampling(
            training.seed,
            method.family == "classical",
            method.any_ways,
            training.device,
            raw or method.family == "tuning",
            self.config.fits_prior,
            in_order,
        )


def load_data(config: Config, layout: Layout | None = None, splits: Sequence[Split] = SPLITS) -> Data:
    """Open the data. A run gives its `layout`, which stays as it is whatever the data and the hub now hold."""
    return Data(config, *config.inputs.open(layout, splits))
