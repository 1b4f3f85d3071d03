"""Drawing images on an accelerator: the CPU makes the random choices, and the device does all work on pixels."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewstep.data.class_tasks import pick
from fewstep.data.images.image_pool import ImagePool
from fewstep.devices import upload

MEMORY_SHARE = 0.25  # the share of the device's free memory that a split's images may take


@dataclass(frozen=True, kw_only=True)
class DevicePool(ImagePool):
    """An `ImagePool` that gives the same images on `device`, without ever copying from it to the CPU."""

    device: torch.device

    def draw(self, random: np.random.Generator, classes: NDArray[np.int64], queries: int, shots: int) -> Tensor:
        rows = list(self.rows.values())
        pixels = self._pixels(np.stack([pick(random, rows[n // self.turns], queries, shots) for n in classes]))
        if self.rotations:
            turns = upload(torch.from_numpy(classes % self.turns), self.device).view(-1, 1, 1, 1, 1)
            pixels = torch.where(turns % 2 == 1, pixels.rot90(1, (3, 4)), pixels)
            pixels = torch.where(turns >= 2, pixels.flip(3, 4), pixels).contiguous()
        if self.flips:
            mirrored = upload(torch.from_numpy(random.random(tuple(pixels.shape[:2])) < 0.5), self.device)
            pixels = torch.where(mirrored[..., None, None, None], pixels.flip(-1), pixels)
        return self._augmented((255 - pixels if self.invert else pixels).float() / 255, random)

    def _pixels(self, rows: NDArray[np.int64]) -> Tensor:
        if self._resident is None:
            return upload(torch.from_numpy(self.values[rows]), self.device)
        images, indices = self._resident
        return images[upload(torch.from_numpy(indices[rows]), self.device)]

    @functools.cached_property
    def _resident(self) -> tuple[Tensor, NDArray[np.int64]] | None:
        """The split's images on the device, and the index there of each row of `values`. None if they do not fit."""
        count = sum(map(len, self.rows.values()))
        if count * self.values[0].nbytes > MEMORY_SHARE * free_bytes(self.device):
            return None
        images = torch.empty((count, *self.values.shape[1:]), dtype=torch.uint8, device=self.device)
        indices, start = np.zeros(len(self.values), dtype=np.int64), 0
        for rows in self.rows.values():  # a class at a time, since `values` may be on disk and larger than memory
            images[start : start + len(rows)] = torch.from_numpy(self.values[np.asarray(rows)])
            indices[rows] = np.arange(start, start + len(rows))
            start += len(rows)
        return images, indices


def free_bytes(device: torch.device) -> int:
    """Return the device's free memory, or 0 if it does not report that."""
    ask = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    return 0 if ask is None else ask(device)[0]
