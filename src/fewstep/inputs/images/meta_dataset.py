"""Meta-Dataset: images from several sources, in tasks whose ways and shots vary."""

import hashlib
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from fewstep.data.groups import Groups
from fewstep.data.meta_dataset.discovery import has_records, list_sources, read_source
from fewstep.data.meta_dataset.mixture import Mixture, source_of
from fewstep.data.meta_dataset.records import Records
from fewstep.data.meta_dataset.sampler import Sampler
from fewstep.data.meta_dataset.tasks import Augmentation, MixtureBatches, MixtureTasks
from fewstep.data.stream import SPLITS, Split, TaskStream
from fewstep.errors import FewstepError, check_choice, option
from fewstep.inputs.images.format import ImageFormat
from fewstep.inputs.images.kind import Images
from fewstep.inputs.kind import Layout, RecordedSplit, Sampling
from fewstep.models.scaling import SIGNED
from fewstep.resizing import CORNERS
from fewstep.settings import setting

log = logging.getLogger("fewstep")

_OTHER_CHANGES = ("invert", "rotations", "flips", "jitter")


@dataclass(frozen=True, kw_only=True)
class MetaDatasetSettings:
    """Meta-Dataset"""

    train_sources: tuple[str, ...] = setting((), "the folders of --data to train on; by default the rest")
    test_sources: tuple[str, ...] = setting((), "the folders of --data to test on; by default all")
    max_ways: int = setting(50, "the most classes in a task; --ways is the least", 2, 10_000)
    max_support: int = setting(500, "the most support examples in a task", 2, 100_000)
    max_queries: int = setting(10, "the most query examples of a class", 1, 10_000)
    noise: float = setting(0.0, "the deviation of the noise on training images, whose pixels are from -1 to 1", 0, 10)


@dataclass(frozen=True, kw_only=True)
class MetaDataset(Images, MetaDatasetSettings):
    datasets: ClassVar[Mapping[str, str]] = {"meta-dataset": "Meta-Dataset"}
    varying = True
    default_resize = CORNERS
    default_scaling = SIGNED

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.ways <= self.max_ways <= self.max_support:
            raise FewstepError(
                f"{option('max_ways')} is {self.max_ways}, but it must be from {option('ways')} ({self.ways}) to "
                f"{option('max_support')} ({self.max_support}), since every class needs a support example. "
                "Change one of them."
            )
        if other := [option(name) for name in _OTHER_CHANGES if getattr(self, name)]:
            raise FewstepError(
                f"Meta-Dataset changes images by {option('noise')} and {option('crop')} alone. Leave out {other[0]}."
            )
        if self.crop >= self.image_size:
            raise FewstepError(f"A crop of {self.crop} px could lose a whole image. Lower {option('crop')}.")
        if self.in_memory is not None:
            raise FewstepError(f"Meta-Dataset's sources are folders. Give {option('data')} a path.")

    @classmethod
    def recognize(cls, data: Any, settings: Mapping[str, Any]) -> str | None:
        named = settings.get("train_sources") or settings.get("test_sources")
        return "meta-dataset" if named or (isinstance(data, Path) and has_records(data)) else None

    @property
    def least_examples(self) -> int:
        return 2

    def task_shape(self) -> str:
        return f"{self.ways}- to {self.max_ways}-way, up to {self.max_support} support examples"

    def task_record(self) -> dict[str, Any]:
        return dict.fromkeys(super().task_record())

    def describe_test(self, episodes: int, groups: int | None) -> str:
        classes = f"{self.ways} to {self.max_ways} new classes"
        return f"{episodes:,} tasks, each of {classes} with up to {self.max_support} images to learn from"

    def unused_settings(self, classical: bool) -> set[str]:
        unused = super().unused_settings(classical) | {"shots", "test_queries", "uneven", *_OTHER_CHANGES}
        return unused if classical else unused | {"train_ways", "train_shots", "queries"}

    def open(self, layout: Layout | None = None, splits: Sequence[Split] = SPLITS) -> tuple[Groups, Layout]:
        """Whichever of the two lists of sources is not given takes all that the other leaves."""
        layout, available = layout or self._new_layout(), self._available()
        for name in (*self.train_sources, *self.test_sources):
            check_choice("source", name, available)
        training = set(self.train_sources or available.keys() - self.test_sources)
        mixture = self._mixture(available, training, self.test_sources or available, layout)
        if untrained := [name for name in self.train_sources if name not in mixture.seen]:
            raise FewstepError(
                f"The source {untrained[0]} has no training classes. Move it to {option('test_sources')}, or add "
                "classes."
            )
        return mixture, Layout(preparation=layout.preparation, backbone=layout.backbone)

    def open_held_out(self, layout: Layout, split: Split, recorded: Callable[[], RecordedSplit]) -> Groups:
        available, trained = self._available(), recorded()["train"]
        tested = [name for name in self.test_sources if name in available]
        training = available.keys() & map(source_of, trained)
        if (missing := [name for name in self.test_sources if name not in available]) and (tested or training):
            log.warning("Leaving out %s: %s has only %s.", ", ".join(missing), self.data, ", ".join(available))
        mixture, known = self._mixture(available, training, tested or available, layout), set(trained.values())
        mixture.seen |= {source_of(name) for name, each in mixture.fingerprints().items() if each in known}
        return mixture

    def keep_split(self, groups: Groups, recorded: RecordedSplit) -> None:
        """The settings decide the split."""

    def tasks(self, groups: Groups | None, layout: Layout, split: Split, sampling: Sampling) -> TaskStream:
        assert isinstance(groups, Mixture)
        ways, shots, queries, seed = self._sizes(split, sampling)
        augmentation = Augmentation(self.noise, self.crop) if split == "train" else Augmentation()
        if split == "train" and sampling.classical:
            return MixtureBatches(groups, ways, shots, queries, augmentation, seed)
        sampler = Sampler(self.ways, self.max_ways, self.max_support, self.max_queries)
        return MixtureTasks(groups, split, sampler, augmentation, seed)

    def sources(self, groups: Groups | None, split: Split) -> dict[str, bool]:
        assert isinstance(groups, Mixture)
        return {name: name in groups.seen for name in groups.by_source(split)}

    def fingerprints(self, groups: Groups, split: Split) -> list[str]:
        """A mixture's own fingerprints hold only each class's first image."""
        return [hashlib.sha256(groups.identities(name).tobytes()).hexdigest() for name in groups.split[split]]

    def input_format(self, layout: Layout) -> ImageFormat:
        return ImageFormat(self.image_size, self.channels, self.invert, layout.preparation or self.default_resize)

    def _available(self) -> dict[str, Path]:
        return list_sources(self._path("a folder that holds each source's records or class folders"))

    def _mixture(
        self, paths: Mapping[str, Path], training: Collection[str], tested: Collection[str], layout: Layout
    ) -> Mixture:
        size, channels, resize = self.image_size, self.channels, layout.preparation
        sources = {name: read_source(paths[name], size, channels, resize) for name in sorted({*training, *tested})}
        if any(isinstance(images, Records) for source in sources.values() for images in source.classes.values()):
            log.info(
                "Records are identified once, to keep those that train out of the tests. On ImageNet that is slow."
            )
        return Mixture(sources, training, size, channels, self.split_seed, self.ways, resize)
