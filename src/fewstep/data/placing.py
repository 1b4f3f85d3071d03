"""Having a stream's tasks made where they are used."""

import copy
from typing import TypeVar

import torch

from fewstep.data.class_tasks import ClassTasks
from fewstep.data.images.device_pool import DevicePool
from fewstep.data.images.image_pool import ImagePool

T = TypeVar("T")


def drawn_on(device: torch.device, tasks: T) -> T:
    """A stream of images as one whose pixels are gathered and augmented on `device`. Other tasks stay as they are."""
    if not isinstance(tasks, ClassTasks) or type(tasks.pool) is not ImagePool:
        return tasks
    placed = copy.copy(tasks)
    placed.pool = DevicePool(**vars(tasks.pool), device=device)
    return placed
