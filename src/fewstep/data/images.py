"""Labelled images with their classes split three ways."""

import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data import folders, omniglot
from fewstep.data.decoding import decode_all
from fewstep.data.episode import Episode
from fewstep.data.sources import ImageFile
from fewstep.data.stream import Split, TaskStream
from fewstep.errors import FewstepError, check_choice, check_count

_SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


class ImageSet:
    """Decoded images by class. Build one with `ImageSet.read` or `ImageSet.omniglot`, and draw `tasks` from it.

    Attributes:
        split: the class names under "train", "val" and "test". No class is in two.
    """

    def __init__(
        self,
        classes: Mapping[str, Sequence[ImageFile]],
        split: Mapping[Split, Sequence[str]],
        size: int,
        channels: int,
        invert: bool,
        split_is_given: bool = True,
    ) -> None:
        check_count("The image size", size)
        if channels not in (1, 3):
            raise FewstepError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.")
        self.split = {part: list(names) for part, names in split.items()}
        names = sorted(classes)
        ends = itertools.accumulate(len(classes[name]) for name in names)
        self._rows = {name: range(end - len(classes[name]), end) for name, end in zip(names, ends, strict=True)}
        self._pixels = decode_all([file for name in names for file in classes[name]], size, channels)
        self._invert = invert
        self._split_is_given = split_is_given

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        *,
        size: int = 32,
        channels: int = 3,
        invert: bool = False,
        split_seed: int = 0,
        held_out: int = 5,
    ) -> Self:
        """Read a folder of class folders, a zip of one, or Omniglot's folders or zips.

        Omniglot has its own split, and so has a folder with train, val and test folders. Otherwise `split_seed`
        sets aside a fifth of the classes, and at least `held_out`, for validation, and as many for testing.
        """
        if found := omniglot.find(Path(path)):
            return cls(omniglot.list_characters(found), omniglot.vinyals_split(), size, channels, invert)
        classes, assigned = folders.list_classes(Path(path))
        split = folders.split_classes(list(classes), assigned, split_seed, held_out)
        return cls(classes, split, size, channels, invert, split_is_given="test" in assigned)

    @classmethod
    def omniglot(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Omniglot at 28 px, light on dark. Without a path it is downloaded and checked."""
        return cls.read(omniglot.download() if path is None else path, size=28, channels=1, invert=True)

    def tasks(
        self,
        split: Split,
        *,
        ways: int = 5,
        shots: int = 1,
        queries: int = 15,
        seed: int = 0,
        rotations: bool = False,
        flips: bool = False,
    ) -> TaskStream:
        """An endless stream of episodes, with `shots` and `queries` images per class and pixels in [0, 1].

        With `rotations`, each class turned by 90°, 180° and 270° is three more classes. With `flips`, half of the
        images are mirrored left to right.
        """
        return _ImageTasks(self, split, ways, shots, queries, seed, rotations, flips)

    def _fingerprints(self) -> dict[str, str]:
        """Each class's pixels as a hash, which is the same wherever the files are and however they are packed."""
        pixels = {name: self._pixels[rows.start : rows.stop] for name, rows in self._rows.items()}
        return {name: hashlib.sha256(images.data).hexdigest()[:16] for name, images in pixels.items()}


class _ImageTasks(TaskStream):
    def __init__(
        self, images: ImageSet, split: Split, ways: int, shots: int, queries: int, seed: int, turn: bool, flip: bool
    ) -> None:
        check_choice("split", split, _SPLIT_WORDS)
        super().__init__(split, shots, queries, seed)
        check_count("ways", ways, minimum=2)
        self._images = images
        self._ways = ways
        self._turns = 4 if turn else 1
        self._flip = flip
        self._classes = [images._rows[name] for name in images.split[split]]
        self._check_sizes()

    def _check_sizes(self) -> None:
        names, needed = self._images.split[self.split], self.shots + self.queries
        if len(names) * self._turns < self._ways:
            counts = ", ".join(f"{len(part)} {_SPLIT_WORDS[key]}" for key, part in self._images.split.items())
            raise FewstepError(
                f"{self._ways}-way tasks need {self._ways} classes in each split, but the {_SPLIT_WORDS[self.split]} "
                f"split has {len(names)} (the data has {len(self._images._rows)} classes: {counts}). "
                "Lower --ways, or add classes."
            )
        short = sorted((len(rows), name) for name, rows in zip(names, self._classes, strict=True) if len(rows) < needed)
        if short:
            others = f", and {len(short) - 1} more {_SPLIT_WORDS[self.split]} classes are short" if short[1:] else ""
            flag = "--queries" if self.split == "train" else "--test-queries"
            raise FewstepError(
                f"Class {short[0][1]!r} has {short[0][0]} image(s), but a task needs {needed} ({self.shots} shots + "
                f"{self.queries} queries){others}. Lower --shots or {flag}, add images, or remove the class."
            )

    def _task(self, index: int) -> Episode:
        random = self._generator(index)
        chosen = random.choice(len(self._classes) * self._turns, self._ways, replace=False)
        pixels = np.stack([self._examples(random, *divmod(number, self._turns)) for number in chosen])
        if self._flip:
            mirrored = random.random(pixels.shape[:2]) < 0.5
            pixels[mirrored] = pixels[mirrored][..., ::-1]
        x = torch.from_numpy(255 - pixels if self._images._invert else pixels).float() / 255
        support, query = x[:, self.queries :].flatten(0, 1), x[:, : self.queries].flatten(0, 1)
        labels = torch.arange(self._ways)
        return Episode(support, labels.repeat_interleave(self.shots), query, labels.repeat_interleave(self.queries))

    def _examples(self, random: np.random.Generator, number: int, turns: int) -> NDArray[np.uint8]:
        rows = self._classes[number]
        picked = rows.start + random.permutation(len(rows))[: self.queries + self.shots]
        return np.rot90(self._images._pixels[picked], turns, axes=(2, 3))
