"""The images that an adapted model reads, brought to the form that its training had."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from fewstep.data.images import image_formats, manifest
from fewstep.data.images.decoding import decode, prepare
from fewstep.data.images.sources import ImageFile, on_disk, walk_pictures
from fewstep.data.tables.table_files import is_table, open_table
from fewstep.deploy.items import Item, unreadable
from fewstep.errors import FewstepError
from fewstep.resizing import SQUARE, Resize


class _Inverse(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 1 - x


@dataclass(frozen=True)
class Images:
    size: int
    channels: int
    invert: bool
    resize: Resize | None = None

    def __post_init__(self) -> None:
        if isinstance(self.resize, Mapping):  # from a saved record
            object.__setattr__(self, "resize", Resize.from_record(self.resize))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, self.size, self.size

    @property
    def batch_size(self) -> int:
        return max(1, min(256, 800_000 // self.size**2))

    def encoder(self) -> nn.Module:
        return _Inverse() if self.invert else nn.Identity()

    def tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values).float() / 255

    def describe(self) -> dict[str, Any]:
        return {"size": self.size, "channels": self.channels, "resize": (self.resize or SQUARE).describe(self.size)}

    def items(self, inputs: Any) -> Iterator[Item]:
        alone = isinstance(inputs, str | os.PathLike | Image.Image) or getattr(inputs, "ndim", 0) in (2, 3)
        for number, given in enumerate([inputs] if alone else inputs, 1):
            name = os.fspath(given) if isinstance(given, str | os.PathLike) else str(number)
            try:
                if isinstance(given, str | os.PathLike):
                    yield from map(self._decoded, _files(name))
                else:
                    yield name, self.pixels(given, f"Image {number}")
            except (FewstepError, OSError) as error:
                yield name, unreadable(error, name)

    def pixels(self, given: Any, name: str) -> NDArray[np.uint8]:
        """From a path, a PIL image, an array (height, width[, channels]) or a tensor (channels, height, width)."""
        if isinstance(given, str | os.PathLike):
            return decode(on_disk(os.fspath(given), ()), self.size, self.channels, self.resize)
        try:
            image = given if isinstance(given, Image.Image) else _picture(given)
            return prepare(image, self.size, self.channels, self.resize)
        except (TypeError, ValueError, OSError) as error:
            raise FewstepError(
                f"{name} cannot be read ({error}). Give a path, a PIL image, or an array of bytes, or of "
                "floats from 0 to 1."
            ) from None

    def _decoded(self, file: ImageFile | FewstepError) -> Item:
        if isinstance(file, FewstepError):
            return "", file
        try:
            return file.location, decode(file, self.size, self.channels, self.resize)
        except FewstepError as error:
            return file.location, error


def _files(name: str) -> Iterator[ImageFile | FewstepError]:
    path, found = Path(name), False
    files: Iterable[ImageFile | FewstepError] = [on_disk(name, ())]
    if path.is_dir() or (path.suffix.lower() == ".zip" and path.exists()):
        files = walk_pictures(path)
    elif is_table(path):
        files = manifest.list_files(open_table(path))
    for file in files:
        found = True
        yield file
    if not found:
        raise FewstepError(f"{name} holds no images ({image_formats.NAMES}). Give another folder.")


def _picture(array: Any) -> Image.Image:
    if isinstance(array, Tensor):
        array = (array.movedim(0, 2) if array.ndim == 3 else array).numpy(force=True)
    array = np.asarray(array)
    if array.dtype.kind == "f":
        if not ((array >= 0) & (array <= 1)).all():
            raise ValueError("its values are not all from 0 to 1")
        array = (255 * array).round().astype(np.uint8)
    if array.dtype not in (np.uint8, np.uint16, np.bool_) or array.ndim not in (2, 3):
        raise TypeError(f"it is {array.dtype} of shape {array.shape}")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
