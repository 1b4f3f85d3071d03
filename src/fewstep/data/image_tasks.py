"""Drawing episodes and batches from decoded images."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data import augmentation
from fewstep.data.episode import Episode
from fewstep.data.stream import Split, TaskStream
from fewstep.errors import FewstepError, check_count, check_rate

SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Pool:
    """The images of one split, and how each is changed as it is drawn."""

    pixels: NDArray[np.uint8]
    rows: Mapping[str, range]  # by class
    invert: bool
    rotations: bool = False
    flips: bool = False
    crop: int = 0
    jitter: float = 0.0

    def __post_init__(self) -> None:
        check_count("crop", self.crop, minimum=0)
        check_rate("jitter", self.jitter)
        if self.crop >= self.pixels.shape[-1]:
            raise FewstepError(f"A crop of {self.crop} px could lose a whole image. Lower --crop.")

    @property
    def turns(self) -> int:
        return 4 if self.rotations else 1

    @property
    def classes(self) -> int:
        return len(self.rows) * self.turns

    def draw(self, random: np.random.Generator, classes: NDArray[np.int64], count: int) -> torch.Tensor:
        """(classes, count, channels, size, size), from 0 to 1."""
        rows = list(self.rows.values())
        pixels = np.stack([self._examples(random, rows[n // self.turns], n % self.turns, count) for n in classes])
        if self.flips:
            mirrored = random.random(pixels.shape[:2]) < 0.5
            pixels[mirrored] = pixels[mirrored][..., ::-1]
        x = self.scaled(pixels).flatten(0, 1)
        x = augmentation.crop(x, self.crop, random) if self.crop else x
        x = augmentation.jitter(x, self.jitter, random) if self.jitter else x
        return x.unflatten(0, (len(classes), count))

    def scaled(self, pixels: NDArray[np.uint8]) -> torch.Tensor:
        return torch.from_numpy(255 - pixels if self.invert else pixels).float() / 255

    def _examples(self, random: np.random.Generator, rows: range, turns: int, count: int) -> NDArray[np.uint8]:
        picked = self.pixels[rows.start + random.permutation(len(rows))[:count]]
        return np.rot90(picked, turns, axes=(2, 3)) if turns else picked


class ImageTasks(TaskStream):
    """Episodes with labels from 0 to ways − 1."""

    def __init__(self, pool: Pool, split: Split, ways: int, shots: int, queries: int, seed: int) -> None:
        super().__init__(split, shots, queries, seed)
        check_count("ways", ways, minimum=2)
        self._pool = pool
        self._ways = ways
        needed = shots + queries
        if short := sorted((len(rows), name) for name, rows in pool.rows.items() if len(rows) < needed):
            others = f", and {len(short) - 1} more {SPLIT_WORDS[split]} classes are short" if short[1:] else ""
            flags = "--shots, --train-shots or --queries" if split == "train" else "--shots or --test-queries"
            remedy = f"Lower {flags}, add images," if short[0][0] > 1 else "Add images,"
            raise FewstepError(
                f"Class {short[0][1]!r} has {short[0][0]} image(s), but a task needs {needed} ({shots} shots + "
                f"{queries} queries){others}. {remedy} or remove the class."
            )

    def _task(self, index: int) -> Episode:
        random = self._generator(index)
        classes, labels = self._choose(random)
        x = self._pool.draw(random, classes, self.queries + self.shots)
        support, query = x[:, self.queries :].flatten(0, 1), x[:, : self.queries].flatten(0, 1)
        return Episode(support, labels.repeat_interleave(self.shots), query, labels.repeat_interleave(self.queries))

    def _choose(self, random: np.random.Generator) -> tuple[NDArray[np.int64], torch.Tensor]:
        return random.choice(self._pool.classes, self._ways, replace=False), torch.arange(self._ways)


class ImageBatches(ImageTasks):
    """Episodes in which a label is the class's number among all `classes` of the split."""

    _labels_are_global = True

    @property
    def classes(self) -> int:
        return self._pool.classes

    def _choose(self, random: np.random.Generator) -> tuple[NDArray[np.int64], torch.Tensor]:
        classes = np.resize(random.permutation(self.classes), self._ways)  # where there are too few, they come again
        return classes, torch.from_numpy(classes)
