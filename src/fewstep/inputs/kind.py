"""The interface of a kind of input. Nothing outside this package asks which kind it has."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fewstep.data.class_tasks import Pool
from fewstep.data.groups import Groups
from fewstep.data.stream import SPLITS, Split, TaskStream
from fewstep.errors import FewstepError, option
from fewstep.heads import GaussianProcess
from fewstep.inputs.format import InputFormat
from fewstep.inputs.options import BackboneSettings, DataSettings, TaskSettings
from fewstep.learners.base import Loss
from fewstep.models.blueprint import Blueprint, Start
from fewstep.models.hub import Backbone
from fewstep.settings import settings_of

RecordedSplit = Mapping[str, Mapping[str, str]]  # "train", "val" and "test" → a group's name → its fingerprint


@dataclass(frozen=True)
class Layout:
    """What a network's shape takes from the data and the hub, beyond the settings."""

    classes: int = 0  # in the training split
    preparation: Any = None  # the kind's own dataclass: a table's columns, how images are resized, a policy's spaces
    backbone: Backbone | None = None  # a pretrained one
    start: Start | None = None  # what `init` brought


class Sampling(NamedTuple):
    """What the drawing of tasks takes from the method and the run."""

    seed: int = 0  # of the training tasks
    classical: bool = False  # training takes batches, whose labels are the same in every batch
    any_ways: bool = False  # the method makes an output layer for each task
    device: str = "cpu"
    raw: bool = False  # give the examples themselves, and not a frozen trunk's outputs
    for_prior: bool = False  # the method has learned where the targets lie, so tasks are not centred
    in_order: bool = False  # a support set is a group's first rows, although no column gives their time


class PretrainedInput(NamedTuple):
    """A published backbone, and how it reads its inputs."""

    format: InputFormat
    blueprint: Blueprint
    weights: Mapping[str, Tensor]


@dataclass(frozen=True)
class Problem:
    """What a method needs to build its learner."""

    model: Callable[[int | None], nn.Module]  # a new backbone with so many outputs, or with no output layer
    loss: Loss
    outputs: int  # for one task
    training_classes: int  # the outputs of a classifier over the whole training split
    preconditioned: Sequence[str] | None = None  # the weights to precondition, if not the rule's own choice
    prior: Callable[[], GaussianProcess] | None = None  # a new head for the data itself, if tasks share their target
    head: str = "discriminant"  # the one of `ADAPT_HEADS` that suits a pretrained backbone's features


@dataclass(frozen=True, kw_only=True)
class InputKind(DataSettings, TaskSettings, BackboneSettings, abc.ABC):
    """One kind of input with its settings: how its data is opened, what its tasks are, and its backbone.

    A subclass is listed in `inputs.registry`. If it has settings of its own, it also inherits from a dataclass that
    declares them. The defaults here are for examples in classes, and an MLP.
    """

    datasets: ClassVar[Mapping[str, str]]  # its values of `dataset`, each with its title in a report
    recipe: ClassVar[str] = ""  # the default recipe, if it does not have the name of the `dataset`
    format: ClassVar[type[InputFormat] | None] = None  # how an adapted model reads and saves this kind
    noun: ClassVar[str] = ""  # the `Groups.kind` of its data, which is the word for one example. Empty if generated
    preparation_key: ClassVar[str] = ""  # the name of `Layout.preparation` in a run's record, if there is one
    has_baselines: ClassVar[bool] = False  # examples are flat vectors, so results are compared with linear models
    reinforcement: ClassVar[bool] = False  # tasks are environments, and the network is a policy
    varying: ClassVar[bool] = False  # tasks differ in their ways and shots, and the kind chooses the held-out classes

    in_memory: Any = field(default=None, compare=False, repr=False)  # a Python object given in the place of a path

    def __post_init__(self) -> None:
        """Refuse settings that do not go together."""
        if self.backbone != "mlp":
            raise FewstepError(
                f"The backbone {self.backbone} takes images, not {self.title}. Set {option('backbone')} to mlp."
            )

    # What follows from the settings alone.

    @classmethod
    def recognize(cls, data: Any, settings: Mapping[str, Any]) -> str | None:
        """The `dataset` that a path or an object in memory is, if it is of this kind."""
        return None

    @classmethod
    def variant(cls, settings: Mapping[str, Any], in_memory: Any) -> str | None:
        """The name of the recipe's variant for these settings, if they call for other defaults."""
        return None

    @property
    def title(self) -> str:
        return self.datasets[self.dataset]

    @property
    def is_users_data(self) -> bool:
        """Whether the data is the user's own, whose classes may differ in size, and not a benchmark."""
        return False

    @property
    def regression(self) -> bool:
        return False

    @property
    def shares_target(self) -> bool:
        """Whether the tasks are groups of one population, which all have the same target."""
        return False

    @property
    def episode_ways(self) -> int | None:
        """The classes that a task draws, or None where a task is not a draw of classes."""
        return self.ways

    @property
    def least_examples(self) -> int:
        """The fewest examples with which a held-out group can give a task."""
        return self.shots + (1 if self.uneven else self.test_queries)

    def task_shape(self) -> str:
        return f"{self.ways}-way {self.shots}-shot" if self.episode_ways else f"{self.shots}-shot"

    def task_record(self) -> dict[str, Any]:
        """The size of a test task, for a result's JSON."""
        return {"ways": self.episode_ways, "shots": self.shots, "queries": self.test_queries}

    def describe_test(self, episodes: int, groups: int | None) -> str:
        """What a test asked of the model, in plain words. `groups` is what `count_groups` gave."""
        examples = f"{self.shots} {self.noun}{'s' if self.shots > 1 else ''}"
        return f"{episodes:,} tasks, each of {self.ways} new classes with {examples} of every class to learn from"

    def unused_settings(self, classical: bool) -> set[str]:
        """Those of its settings that have no effect, given the others."""
        unused = {"width", "normalization"} if self.pretrained else {"blocks"}
        if self.backbone != "mlp":
            unused.add("depth")
        return unused if self.episode_ways else unused | {"ways", "train_ways", "uneven"}

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in settings_of(self)}

    # The data and its tasks.

    @abc.abstractmethod
    def open(self, layout: Layout | None = None, splits: Sequence[Split] = SPLITS) -> tuple[Groups | None, Layout]:
        """Read the labelled data, which is None if tasks are generated. A run gives its `layout`, which then stays.

        Where the data has files for each split, only the `splits` need be read.
        """

    def open_held_out(self, layout: Layout, split: Split, recorded: Callable[[], RecordedSplit]) -> Groups | None:
        """Read the data to test a run on. `recorded` gives the run's own split."""
        return self.open(layout, [split])[0]

    def keep_split(self, groups: Groups, recorded: RecordedSplit) -> None:
        """Give the data the split of the run that resumes on it, if the data alone could be split in another way."""

    def tasks(self, groups: Groups | None, layout: Layout, split: Split, sampling: Sampling) -> TaskStream:
        """The tasks of a split. Only the training tasks depend on the seed."""
        assert groups is not None
        draw = groups.class_batches if split == "train" and sampling.classical else groups.class_tasks
        return draw(self.pool(groups, layout, split, sampling), split, *self._sizes(split, sampling), self.uneven)

    def pool(self, groups: Groups, layout: Layout, split: Split, sampling: Sampling) -> Pool:
        """The examples of a split by class, as the network takes them."""
        return groups.pool(split)

    def count_groups(self, tasks: Callable[[], TaskStream]) -> int | None:
        """The number of groups that take turns in the tasks, if one group's tasks are not independent of each other."""
        return None

    def sources(self, groups: Groups | None, split: Split) -> dict[str, bool] | None:
        """The sources that take turns in the tasks, each with whether the run trained on it."""
        return None

    def fingerprints(self, groups: Groups, split: Split) -> list[str]:
        """Hashes that change whenever an example of the split does."""
        return [groups.fingerprints()[name] for name in groups.split[split]]

    # The network, and what is saved of it.

    def blueprint(self, layout: Layout) -> Blueprint:
        """The backbone's shape. With an empty layout, it is the smallest that these settings allow."""
        return Blueprint("mlp", self.width, 1, 1, depth=self.depth)

    def problem(self, layout: Layout) -> Problem:
        def model(outputs: int | None) -> nn.Module:
            given = layout.backbone or layout.start
            return self.blueprint(layout).build(outputs, given.weights if given else None, self.blocks)

        if self.regression:
            return Problem(model, F.mse_loss, 1, 0)
        return Problem(model, F.cross_entropy, self.ways, layout.classes, head=(self.format or InputFormat).first_head)

    def published_weights(self, layout: Layout) -> dict[str, Tensor]:
        """Read the pretrained backbone's weights again, as they were before a run trained them."""
        return {}

    @classmethod
    def open_pretrained(cls, source: str, image_size: int | None) -> PretrainedInput | None:
        """Open a published backbone to adapt, if it takes this kind of input."""
        return None

    def read_preparation(self, record: Any) -> Any:
        """`Layout.preparation` from its JSON."""
        return None

    @abc.abstractmethod
    def input_format(self, layout: Layout) -> InputFormat:
        """How a model that is adapted from this run reads its inputs."""

    def _sizes(self, split: Split, sampling: Sampling) -> tuple[int, int, int, int]:
        """The ways, shots, queries and seed of a split's tasks."""
        if split == "train":
            return self.train_ways or self.ways, self.train_shots or self.shots, self.queries, sampling.seed
        return self.ways, self.shots, self.test_queries, 0

    def _path(self, what: str) -> Path:
        if not self.data:
            raise FewstepError(f"This recipe needs data. Give {what} with {option('data')}.")
        return Path(self.data)
