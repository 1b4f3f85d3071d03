"""How an adapted model reads images, and brings them to the form that its training had."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from fewstep.data.examples import pairs
from fewstep.data.images import folders, image_formats, manifest
from fewstep.data.images.decoding import decode, decode_all, prepare
from fewstep.data.images.identities import identify
from fewstep.data.images.sources import SUFFIXES, ImageFile, on_disk, walk_pictures
from fewstep.data.seen import Seen
from fewstep.data.tables.table_files import is_table, open_table
from fewstep.errors import FewstepError
from fewstep.inputs.format import InputFormat, Item, NearCopies, unreadable
from fewstep.inputs.images.near_copies import group_near_copies, typical_distances
from fewstep.inputs.support import Support
from fewstep.resizing import SQUARE, Resize


class _Inverse(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 1 - x


@dataclass(frozen=True)
class ImageFormat(InputFormat):
    """Square images, as tensors (channels, size, size) from 0 to 1."""

    name = "images"
    noun = "image"
    has_one_label = True
    tunes_on_views = True

    size: int
    channels: int
    invert: bool = False
    resize: Resize | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{**record, "resize": Resize.from_record(record["resize"])})

    @property
    def batch_size(self) -> int:
        return max(1, min(256, 800_000 // self.size**2))

    def encoder(self) -> nn.Module:
        return _Inverse() if self.invert else nn.Identity()

    def tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values).float() / 255

    def example(self, count: int) -> Tensor:
        return torch.rand(count, self.channels, self.size, self.size, generator=torch.Generator().manual_seed(0))

    def describe(self) -> dict[str, Any]:
        return {"size": self.size, "channels": self.channels, "resize": (self.resize or SQUARE).describe(self.size)}

    def read_support(
        self, examples: Any, labels: Iterable[Any] | None = None, target: str = "", classify: bool | None = None
    ) -> Support:
        forms = (self, _THUMBNAILS)
        if isinstance(examples, str | os.PathLike):
            files, labels = _labelled_files(Path(examples), target)
            names = [file.location for file in files]
            pixels, thumbnails = (decode_all(files, form.size, form.channels, form.resize) for form in forms)
        else:
            images, labels = pairs(examples, labels)
            if any(isinstance(label, float) for label in labels):
                manifest.check_classes(map(str, labels), "The labels")
            names = [
                os.fspath(image) if isinstance(image, str | os.PathLike) else f"Image {number}"
                for number, image in enumerate(images, 1)
            ]
            pixels, thumbnails = (np.stack(list(map(form.pixels, images, names))) for form in forms)
        digests = (hashlib.sha256(image.tobytes()).digest() for image in pixels)
        folders.check_copies_agree(zip(digests, labels, names, strict=True))
        return Support(self, pixels, names, labels, signatures=thumbnails).without_copies()

    def show(self, support: Support, row: int) -> Image.Image:
        return to_picture(torch.tensor(support.values[support.indices[row]]))

    def near_copies(self, support: Support, y: Tensor, scale: Sequence[float] = ()) -> NearCopies:
        thumbnails = torch.from_numpy(_thumbnails(support))
        scale = tuple(scale) or typical_distances(thumbnails, y)
        return NearCopies(group_near_copies(thumbnails, y, typical=scale), scale)

    def find_seen(self, support: Support, seen: Iterable[Seen]) -> NDArray[np.bool_]:
        identities, found = identify(_thumbnails(support)), np.zeros(len(support), bool)
        for part in seen:
            if part.kind == "image":
                found |= part.find(identities) >= 0
        return found

    def read(self, inputs: Any) -> Iterator[Item]:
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
        """Read a path, a PIL image, an array (height, width[, channels]) or a tensor (channels, height, width)."""
        if isinstance(given, str | os.PathLike):
            return decode(on_disk(os.fspath(given), ()), self.size, self.channels, self.resize)
        try:
            image = to_picture(given)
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


_THUMBNAILS = ImageFormat(32, 3, resize=SQUARE)  # for recognising images, the same for every model


def _thumbnails(support: Support) -> NDArray[np.uint8]:
    assert support.signatures is not None
    return support.signatures[support.indices]


def _labelled_files(path: Path, target: str) -> tuple[list[ImageFile], list[str]]:
    if path.suffix.lower() in SUFFIXES and path.is_file():
        raise FewstepError(f"{path} is one image. Give a folder that holds a folder for each class.")
    if is_table(path):
        classes = manifest.list_classes(open_table(path, [target] if target else []), target)
    else:
        classes = folders.list_classes(path, strict=True)[0]
    names = sorted(classes)
    return [file for name in names for file in classes[name]], [name for name in names for _ in classes[name]]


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


def to_picture(array: Any) -> Image.Image:
    """Convert an array (height, width[, channels]) or a tensor (channels, height, width) to a PIL image."""
    if isinstance(array, Image.Image):
        return array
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
