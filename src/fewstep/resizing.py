"""Resizing and cropping an image to the square that a model takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image

from fewstep.errors import FewstepError, check_choice, check_count

FILTERS = (*(each.name.lower() for each in Image.Resampling), "bilinear-corners", "none")
MAX_SIDE = 4096
_MAX_ASPECT = 16  # a longer strip is cut to its middle first, since enlarging all of it could take gigabytes


@dataclass(frozen=True)
class Resize:
    """A resize followed by a centre crop. With no edge given, the whole image is resized to the model's square.

    Attributes:
        filter: one of Pillow's; "bilinear-corners", which is `F.interpolate` with `align_corners` and no
            antialiasing; or "none", which only crops.
        shortest_edge: the new length of the shorter side, which keeps the aspect ratio.
        height, width: the new shape, whatever the aspect ratio.
    """

    filter: str = "lanczos"
    shortest_edge: int = 0
    height: int = 0
    width: int = 0

    def __post_init__(self) -> None:
        check_choice("filter", self.filter, FILTERS)
        for name in ("shortest_edge", "height", "width"):
            check_count(name, getattr(self, name), minimum=0)
            if getattr(self, name) > MAX_SIDE:
                raise FewstepError(f"Images may be resized to at most {MAX_SIDE:,} px, not {getattr(self, name):,}.")

    @classmethod
    def from_record(cls, record: Mapping[str, Any] | None) -> "Resize | None":
        """Read a saved resize. Runs and models of format version 1 have none."""
        return None if record is None else cls(**record)

    @property
    def is_plain(self) -> bool:
        """Whether an image that already has the model's shape is left unchanged."""
        return not (self.shortest_edge or self.height or self.width)

    def describe(self, size: int) -> dict[str, Any]:
        """Describe the steps, for someone who prepares images without fewstep."""
        shape = {"height": self.height or size, "width": self.width or size}
        edges = {"shortest_edge": self.shortest_edge} if self.shortest_edge else shape
        return {"filter": self.filter, **({} if self.filter == "none" else edges), "center_crop": size}

    def __call__(self, image: Image.Image, size: int, channels: int) -> NDArray[np.uint8]:
        """Resize and crop an image, and return it as (channels, size, size)."""
        mode = "L" if channels == 1 else "RGB"
        image = self._resized(image if image.mode == mode else image.convert(mode), size)
        return np.asarray(_center_crop(image, size, size)).reshape(size, size, channels).transpose(2, 0, 1)

    def _resized(self, image: Image.Image, size: int) -> Image.Image:
        if self.filter == "none":
            return image
        width, height = self.width or size, self.height or size
        if self.shortest_edge:
            short = min(image.size)
            image = _center_crop(image, *(min(side, _MAX_ASPECT * short) for side in image.size))
            width, height = (self.shortest_edge * side // short for side in image.size)
        if self.filter != "bilinear-corners":
            return image.resize((width, height), Image.Resampling[self.filter.upper()])
        planes = [_interpolated(plane, height, width) for plane in image.split()]
        return Image.merge(image.mode, planes)


SQUARE = Resize()
CORNERS = Resize("bilinear-corners")  # Meta-Dataset's


def _center_crop(image: Image.Image, width: int, height: int) -> Image.Image:
    """Crop around the centre, padding with black if the image is too small."""
    if image.size == (width, height):
        return image
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _interpolated(plane: Image.Image, height: int, width: int) -> Image.Image:
    x = torch.from_numpy(np.array(plane, np.float32))[None, None]
    resized = F.interpolate(x, (height, width), mode="bilinear", align_corners=True)
    return Image.fromarray(resized[0, 0].round_().byte().numpy())
