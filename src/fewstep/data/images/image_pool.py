"""Drawing decoded images for episodes, with augmentation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data.class_tasks import Pool, pick
from fewstep.data.images import augmentation
from fewstep.errors import FewstepError, check_count, check_rate, option


@dataclass(frozen=True)
class Reordered:
    """A lazy `values[order]`, since the images may be on disk and larger than memory."""

    values: NDArray[np.uint8]
    order: NDArray[np.int64]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, rows: Any) -> NDArray[np.uint8]:
        return np.asarray(self.values[self.order[rows]])


@dataclass(frozen=True)
class ImagePool(Pool):
    """A pool of images, which are drawn as (..., channels, size, size) from 0 to 1."""

    noun = "image"
    invert: bool
    rotations: bool = False
    flips: bool = False
    crop: int = 0
    jitter: float = 0.0

    def __post_init__(self) -> None:
        check_count("crop", self.crop, minimum=0)
        check_rate("jitter", self.jitter)
        if self.crop >= self.values.shape[-1]:
            raise FewstepError(f"A crop of {self.crop} px could lose a whole image. Lower {option('crop')}.")

    @property
    def turns(self) -> int:
        return 4 if self.rotations else 1

    @property
    def classes(self) -> int:
        return len(self.rows) * self.turns

    def draw(self, random: np.random.Generator, classes: NDArray[np.int64], queries: int, shots: int) -> torch.Tensor:
        rows = list(self.rows.values())
        picked = [(self.values[pick(random, rows[n // self.turns], queries, shots)], n % self.turns) for n in classes]
        pixels = np.stack([np.rot90(images, turns, axes=(2, 3)) if turns else images for images, turns in picked])
        if self.flips:
            mirrored = random.random(pixels.shape[:2]) < 0.5
            pixels[mirrored] = pixels[mirrored][..., ::-1]
        return self._augmented(self._scaled(pixels), random)

    def _augmented(self, images: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
        x = images.flatten(0, 1)
        x = augmentation.crop(x, self.crop, random) if self.crop else x
        x = augmentation.jitter(x, self.jitter, random) if self.jitter else x
        return x.unflatten(0, images.shape[:2])

    def take(self, rows: NDArray[np.int64]) -> torch.Tensor:
        return self._scaled(self.values[rows])

    def _scaled(self, pixels: NDArray[np.uint8]) -> torch.Tensor:
        return torch.from_numpy(255 - pixels if self.invert else pixels).float().div_(255)
