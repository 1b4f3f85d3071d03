"""Meta-Dataset's episodes, and batches of its training classes for classical training."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.data.images.augmentation import crop
from fewstep.data.meta_dataset.mixture import Mixture
from fewstep.data.meta_dataset.sampler import Sampler
from fewstep.data.stream import SPLIT_WORDS, SPLITS, Split, TaskStream
from fewstep.errors import FewstepError, option


@dataclass(frozen=True)
class Augmentation:
    """Adds Gaussian noise, on the scale of pixels from −1 to 1, and shifts by up to `crop` px with reflection."""

    noise: float = 0.0
    crop: int = 0

    def __call__(self, images: Tensor, random: np.random.Generator) -> Tensor:
        if self.noise:
            images = images + self.noise / 2 * torch.from_numpy(random.standard_normal(images.shape, np.float32))
        return crop(images, self.crop, random, "reflect") if self.crop else images


class MixtureTasks(TaskStream):
    """Episodes of variable ways and shots, each from one source.

    Training picks the source at random, and augments the support set. In validation and testing the sources take turns
    in the order of `names`, and each one's episodes do not depend on the other sources.
    """

    def __init__(self, mixture: Mixture, split: Split, sampler: Sampler, augment: Augmentation, seed: int) -> None:
        super().__init__(split, sampler.max_support, sampler.max_queries, seed)
        self._mixture, self._sampler, self._augment = mixture, sampler, augment
        self._groups = {name: self._groups_of(name, classes) for name, classes in mixture.by_source(split).items()}
        self.names = list(self._groups)

    def _groups_of(self, source: str, classes: list[str]) -> list[list[str]]:
        if short := [name for name in classes if self._mixture.size_of(name) < 2]:
            raise FewstepError(f"Class {short[0]!r} has 1 image, but a task needs 2. Add images, or remove the class.")
        present, ways = set(classes), self._sampler.min_ways
        groups = [[f"{source}/{name}" for name in group] for group in self._mixture.sources[source].groups] or [classes]
        groups = [[name for name in group if name in present] for group in groups]
        if (most := max(map(len, groups))) < ways:
            raise FewstepError(
                f"A task has at least {ways} classes, but the source {source} can give it {most} "
                f"{SPLIT_WORDS[self.split]} classes. Lower {option('ways')}, add classes, or choose the sources with "
                f"{option('train_sources')} and {option('test_sources')}."
            )
        return [group for group in groups if len(group) >= ways]

    def task_at(self, index: int) -> Episode:
        if self.split == "train":
            random = self._generator(index)
            source = self.names[random.integers(len(self.names))]
        else:
            turn, position = divmod(index, len(self.names))
            source = self.names[position]
            key = (SPLITS.index(self.split), turn, zlib.crc32(source.encode(errors="replace")))
            random = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
        mixture = self._mixture
        classes = self._sampler.classes(random, self._groups[source], mixture.sources[source].whole_groups)
        sizes = np.array([mixture.size_of(name) for name in classes])
        shots, queries = self._sampler.counts(random, sizes)
        picked = {
            name: random.choice(size, queries + count, replace=False)
            for name, size, count in zip(classes, sizes, shots, strict=True)
        }
        support = mixture.images((name, row) for name, rows in picked.items() for row in rows[queries:])
        query = mixture.images((name, row) for name, rows in picked.items() for row in rows[:queries])
        labels = torch.arange(len(classes))
        support_y, query_y = labels.repeat_interleave(torch.from_numpy(shots)), labels.repeat_interleave(queries)
        return Episode(self._augment(support, random), support_y, query, query_y)


class MixtureBatches(TaskStream):
    """Batches of `ways` training classes from random sources. A label is the class's index among all of them."""

    labels_are_global = True

    def __init__(self, mixture: Mixture, ways: int, shots: int, queries: int, augment: Augmentation, seed: int) -> None:
        super().__init__("train", shots, queries, seed)
        self._mixture, self._ways, self._augment = mixture, ways, augment
        self._classes = list(mixture.by_source("train").values())
        self._labels = {name: label for label, name in enumerate(mixture.split["train"])}

    def task_at(self, index: int) -> Episode:
        random, each = self._generator(index), self.shots + self.queries
        shares = random.multinomial(self._ways, [1 / len(self._classes)] * len(self._classes))
        classes = [
            names[at]
            for names, share in zip(self._classes, shares, strict=True)
            for at in _sample(random, len(names), share)
        ]
        wanted = [(name, row) for name in classes for row in _sample(random, self._mixture.size_of(name), each)]
        x = self._augment(self._mixture.images(wanted), random).unflatten(0, (self._ways, each))
        labels = torch.tensor([self._labels[name] for name in classes])
        support, query = x[:, : self.shots].flatten(0, 1), x[:, self.shots :].flatten(0, 1)
        return Episode(support, labels.repeat_interleave(self.shots), query, labels.repeat_interleave(self.queries))


def _sample(random: np.random.Generator, size: int, count: int) -> list[int]:
    """Draw `count` distinct numbers below `size`. If there are too few, they repeat."""
    return np.resize(random.choice(size, min(size, count), replace=False), count).tolist()
