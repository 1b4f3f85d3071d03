"""Labelled images with their classes split three ways."""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fewstep.data import cifar, folders, manifest, omniglot
from fewstep.data.benchmarks import finding
from fewstep.data.benchmarks.unpacking import Unpacked, unpack
from fewstep.data.class_tasks import ClassBatches
from fewstep.data.decoding import check_shape, decode_all, resize_all
from fewstep.data.groups import Groups, deal
from fewstep.data.image_pool import ImagePool
from fewstep.data.sources import ImageFile
from fewstep.data.stream import SPLITS, Split, TaskStream
from fewstep.data.table_files import is_table, open_table
from fewstep.errors import FewstepError


class ImageSet(Groups):
    """Decoded images by class. Build one with `read` or a benchmark's name, and draw `tasks` from it.

    Attributes:
        split: the class names under "train", "val" and "test". No class is in two.
    """

    def __init__(
        self,
        classes: Mapping[str, Sequence[ImageFile] | NDArray[np.uint8]] | Unpacked,
        split: Mapping[Split, Sequence[str]],
        size: int,
        channels: int,
        invert: bool,
        split_is_given: bool = True,
    ) -> None:
        check_shape(size, channels)
        self._invert = invert
        self._split_is_given = split_is_given
        self._absent: Mapping[Split, str] = {}  # why a benchmark lacks a split
        if isinstance(classes, Unpacked):
            super().__init__(classes.sizes, split)
            self._values = classes.values
            return
        names = sorted(classes)
        super().__init__({name: len(classes[name]) for name in names}, split)
        arrays = [resize_all(part, size, channels) for name in names if isinstance(part := classes[name], np.ndarray)]
        if arrays:
            self._values = np.ascontiguousarray(np.concatenate(arrays))
        else:
            self._values = decode_all([file for name in names for file in classes[name]], size, channels)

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
        target: str = "",
    ) -> Self:
        """Read a folder of class folders, a zip of one, a manifest, or a benchmark's files.

        A benchmark has its own split, and so has a folder with train, val and test folders. Otherwise `split_seed`
        sets aside a fifth of the classes, and at least `held_out`, for validation, and as many for testing. `target`
        names a manifest's column of labels, where that is not clear.
        """
        if reader := finding.find(Path(path)):
            return cls._benchmark(reader, SPLITS, size, channels, invert)
        if is_table(Path(path)):
            listed = manifest.list_classes(open_table(Path(path), [target] if target else []), target)
            return cls(listed, deal(listed, {}, split_seed, held_out), size, channels, invert, split_is_given=False)
        if found := omniglot.find(Path(path)):
            return cls(omniglot.list_characters(found), omniglot.vinyals_split(), size, channels, invert)
        if (benchmark := cifar.find(Path(path))) and (
            images := cls._cifar(Path(path), benchmark, size, channels, invert)
        ):
            return images
        classes, assigned = folders.list_classes(Path(path))
        assigned = assigned or finding.split_of_classes(classes, Path(path)) or {}
        split = deal(classes, assigned, split_seed, held_out)
        return cls(classes, split, size, channels, invert, split_is_given="test" in assigned)

    @classmethod
    def omniglot(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Omniglot at 28 px, light on dark. Without a path it is downloaded and checked."""
        return cls.read(omniglot.download() if path is None else path, size=28, channels=1, invert=True)

    @classmethod
    def cifar_fs(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """CIFAR-100 at 32 px, split as CIFAR-FS. Without a path it is downloaded and checked."""
        return cls._require_cifar(path, "cifar-fs")

    @classmethod
    def fc100(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """CIFAR-100 at 32 px, split as FC100. Without a path it is downloaded and checked."""
        return cls._require_cifar(path, "fc100")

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
        crop: int = 0,
        jitter: float = 0.0,
        uneven: bool = False,
    ) -> TaskStream:
        """An endless stream of episodes, with `shots` and `queries` images per class and pixels in [0, 1].

        With `rotations`, each class turned by 90°, 180° and 270° is three more classes. With `flips`, half of the
        images are mirrored left to right. `crop` pads by so many pixels and cuts at random. `jitter` is how far
        brightness, contrast and saturation vary. With `uneven`, a class with too few images for its queries repeats
        them.
        """
        pool = self._pool(split, rotations=rotations, flips=flips, crop=crop, jitter=jitter)
        return self._tasks(pool, split, ways, shots, queries, seed, uneven)

    def batches(
        self,
        split: Split = "train",
        *,
        ways: int = 32,
        shots: int = 1,
        queries: int = 1,
        seed: int = 0,
        rotations: bool = False,
        flips: bool = False,
        crop: int = 0,
        jitter: float = 0.0,
    ) -> ClassBatches:
        """Like `tasks`, for classical training: a label is the class's number among the stream's `classes`.

        If there are fewer classes than `ways`, some come more than once.
        """
        pool = self._pool(split, rotations=rotations, flips=flips, crop=crop, jitter=jitter)
        return self._batches(pool, split, ways, shots, queries, seed, uneven=False)

    @classmethod
    def _benchmark(
        cls, reader: finding.Reader, wanted: Collection[Split], size: int, channels: int, invert: bool
    ) -> Self:
        check_shape(size, channels)
        found = reader(wanted)
        if not any(found.split.values()):
            raise FewstepError(next(found.absent[split] for split in wanted if split in found.absent))
        classes = found.images if isinstance(found.images, Mapping) else unpack(found.images, size, channels)
        images = cls(classes, found.split, size, channels, invert)
        images._absent = found.absent
        return images

    @classmethod
    def _require_cifar(cls, path: str | os.PathLike[str] | None, benchmark: cifar.Benchmark) -> Self:
        images = cls._cifar(cifar.download() if path is None else Path(path), benchmark, 32, 3, invert=False)
        if images is None:
            raise FewstepError(f"{path} is not CIFAR-100. Read other class folders with ImageSet.read.")
        return images

    @classmethod
    def _cifar(cls, path: Path, benchmark: cifar.Benchmark, size: int, channels: int, invert: bool) -> Self | None:
        if (found := cifar.read(path, benchmark)) is None:
            return None
        images = cls(*found, size, channels, invert)
        # Each form of the files has an order of its own. Ordered by their pixels, they all give the same tasks.
        pixels = np.asarray(images._values)
        keys = [hashlib.sha256(image.data).digest() for image in pixels]
        images._values = pixels[[row for rows in images._rows.values() for row in sorted(rows, key=keys.__getitem__)]]
        return images

    def _pool(self, split: Split, **changes: Any) -> ImagePool:
        return ImagePool(self._values, self._rows_of(split), self._invert, **changes)

    def _rows_of(self, split: Split) -> dict[Any, range]:
        if split in self._absent:
            raise FewstepError(self._absent[split])
        return super()._rows_of(split)
