"""A Dataset of (image, label) pairs, read as class folders would be."""

import hashlib
import io
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch

from fewstep.data.groups import assign_splits
from fewstep.data.images import folders
from fewstep.data.images.image_set import ImageSet
from fewstep.data.images.sources import ImageFile
from fewstep.data.tables.targets import usual_spellings
from fewstep.errors import FewstepError
from fewstep.inputs.images.format import to_picture
from fewstep.resizing import Resize

_READ_TWICE = 20  # items, to notice a random transform


def read_dataset(
    dataset: Any, size: int, channels: int, invert: bool, resize: Resize | None, split_seed: int, held_out: int
) -> ImageSet:
    """Each image is read once, and kept as a PNG. Labels that index the dataset's `classes` take those names."""
    files, labels = zip(*_labelled_files(dataset), strict=True)
    again = zip(files[:_READ_TWICE], _labelled_files(dataset), strict=False)
    if any(file.stamp != second.stamp for file, (second, _) in again):
        raise FewstepError(
            "This Dataset gives other images each time that it is read, and a run reads it once. Remove its random "
            "transform, and set `flips`, `crop` or `jitter`. Or use fewstep.data.ExampleSet with a Trainer."
        )
    spellings, classes = usual_spellings(labels, "The labels"), dict[str, list[ImageFile]]()
    for file, label in zip(files, labels, strict=True):
        classes.setdefault(spellings[label], []).append(file)
    split = assign_splits(classes, {}, split_seed, held_out)
    folders.check_one_label(classes, split)
    return ImageSet(classes, split, size, channels, invert, False, resize)


def _labelled_files(dataset: Any) -> Iterator[tuple[ImageFile, str]]:
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and len(dataset)):
        raise FewstepError("Give `data` a path, a data frame, or a Dataset of (example, label) pairs with a length.")
    names = () if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", ())
    for index in range(len(dataset)):
        item, encoded = dataset[index], io.BytesIO()
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise FewstepError(f"Item {index} of `data` is not a pair (example, label).")
        try:
            to_picture(item[0]).save(encoded, "PNG", compress_level=1)
        except (TypeError, ValueError, OSError) as error:
            raise FewstepError(
                f"Item {index} of `data` is not an image ({error}). Give PIL images, or arrays of bytes or of floats "
                "from 0 to 1, without normalising them."
            ) from None
        label = item[1].tolist() if isinstance(item[1], torch.Tensor | np.ndarray | np.generic) else item[1]
        if not isinstance(label, int | str):
            raise FewstepError(f"Item {index} of `data` has the label {label!r}. A class is a text or a whole number.")
        if isinstance(label, int) and 0 <= label < len(names):
            label = names[label]
        stamp = hashlib.sha256(encoded.getvalue()).hexdigest()
        yield ImageFile((f"item {index}",), f"item {index}", stamp, encoded.getvalue), str(label)
