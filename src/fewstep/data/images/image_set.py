"""`ImageSet`: labelled images, with their classes split into train, val and test."""

import functools
import hashlib
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from fewstep.data.benchmarks import cifar, discovery, omniglot
from fewstep.data.benchmarks.contents import Box
from fewstep.data.benchmarks.fine_grained import cut_out
from fewstep.data.benchmarks.packed_images import Unpacked, unpack
from fewstep.data.class_tasks import ClassBatches
from fewstep.data.digests import Identities
from fewstep.data.groups import Groups, assign_splits
from fewstep.data.images import folders, manifest
from fewstep.data.images.decoding import check_shape, decode_all, resize_all
from fewstep.data.images.identities import THUMBNAIL, find_images, identify, identify_files
from fewstep.data.images.image_pool import ImagePool, Reordered
from fewstep.data.images.sources import ImageFile
from fewstep.data.seen import Seen, overlap, seen_in
from fewstep.data.stream import SPLITS, Split, TaskStream
from fewstep.data.tables.table_files import is_table, open_table
from fewstep.errors import FewstepError, advice
from fewstep.resizing import SQUARE, Resize

log = logging.getLogger("fewstep")


class ImageGroups(Groups):
    """A data set of images, which are recognised even after resizing or compression."""

    kind = "image"

    @staticmethod
    def find_copies(examples: Identities, seen: Seen, header: Sequence[str]) -> NDArray[np.int64]:
        return find_images(examples, seen.identities)

    def _alternative(self) -> str:
        return f"For a few classes of photos, `{advice('fewstep adapt', 'fewstep.adapt')}` needs no training."


class ImageSet(ImageGroups):
    """Labelled images, decoded and grouped by class.

    Build one with `read`, `omniglot`, `cifar_fs` or `fc100`, and draw episodes from it with `tasks`.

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
        resize: Resize | None = SQUARE,
        boxes: Mapping[str, Box] | None = None,
    ) -> None:
        check_shape(size, channels)
        self._invert, self.resize = invert, resize
        self.split_is_given = split_is_given
        self._absent: Mapping[Split, str] = {}  # why a benchmark lacks a split
        self._files: Sequence[ImageFile] = ()
        self._identify: Callable[[], Identities]  # computes the identities, when they are first needed
        if isinstance(classes, Unpacked):
            super().__init__(classes.sizes, split)
            self.values, self._identify = classes.values, classes.identify
            return
        names = sorted(classes)
        super().__init__({name: len(classes[name]) for name in names}, split)
        if arrays := [part for name in names if isinstance(part := classes[name], np.ndarray)]:
            resized = [resize_all(part, size, channels, resize) for part in arrays]
            self.values = np.ascontiguousarray(np.concatenate(resized))
            self._identify = identify(image for part in arrays for image in resize_all(part, THUMBNAIL, 3)).copy
            return
        self._files = files = [file for name in names for file in classes[name]]
        shown = [cut_out(file, boxes[file.location]) for file in files] if boxes else files
        self.values = decode_all(shown, size, channels, resize)
        self._identify = functools.partial(identify_files, files)
        if not boxes and (size, channels, resize) == (THUMBNAIL, 3, SQUARE):  # the thumbnails are decoded already
            self._identify = functools.partial(identify, self.values)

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
        resize: Resize | None = SQUARE,
    ) -> Self:
        """Read a folder of class folders, a zip of one, a manifest, or a benchmark's files.

        A benchmark keeps its own split, and so does a folder with train, val and test folders. Otherwise a fifth of the
        classes is set aside for validation, and as many for testing.

        Args:
            path: the folder, zip or table.
            size: the side in pixels of the square that each image is resized to.
            channels: 1 for grey, or 3 for colour.
            invert: swap dark and light.
            split_seed: chooses the validation and test classes.
            held_out: the fewest classes in each of those two splits.
            target: a manifest's column of labels, if that is not clear.
            resize: for a pretrained model, give its `resize`. None reads images as format version 1 did.
        """
        if reader := discovery.find(Path(path)):
            return cls.from_benchmark(reader, SPLITS, size, channels, invert, resize)
        if is_table(Path(path)):
            listed = manifest.list_classes(open_table(Path(path), [target] if target else []), target)
            split = assign_splits(listed, {}, split_seed, held_out)
            if resize is not None:
                folders.check_one_label(listed, split)
            return cls(listed, split, size, channels, invert, False, resize)
        if found := omniglot.find(Path(path)):
            return cls(omniglot.list_characters(found), omniglot.vinyals_split(), size, channels, invert, True, resize)
        if (benchmark := cifar.find(Path(path))) and (
            images := cls.from_cifar(Path(path), benchmark, size, channels, invert, resize)
        ):
            return images
        classes, assigned = folders.list_classes(Path(path))
        published = None if assigned else discovery.split_of_classes(classes, Path(path), resize is None)
        assigned = published or assigned
        split = assign_splits(classes, assigned, split_seed, held_out)
        if resize is not None and not published:
            classes = folders.without_held_out(classes, split)
            folders.check_one_label(classes, split)
        return cls(classes, split, size, channels, invert, "test" in assigned, resize)

    @classmethod
    def omniglot(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Read Omniglot at 28 px, light on dark. Without a path it is downloaded and checked."""
        return cls.read(omniglot.download() if path is None else path, size=28, channels=1, invert=True)

    @classmethod
    def cifar_fs(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Read CIFAR-100 at 32 px, split as CIFAR-FS. Without a path it is downloaded and checked."""
        return cls._require_cifar(path, "cifar-fs")

    @classmethod
    def fc100(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Read CIFAR-100 at 32 px, split as FC100. Without a path it is downloaded and checked."""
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
        """Return an endless stream of episodes, with pixels from 0 to 1.

        Validation and test episodes leave out any image that an earlier split has too.

        Args:
            split: "train", "val" or "test".
            ways: classes in each episode.
            shots: support images of each class.
            queries: query images of each class.
            seed: the same seed gives the same episodes.
            rotations: add each class turned by 90°, 180° and 270° as three more classes.
            flips: mirror half of the images left to right.
            crop: pad by this many pixels, and crop at random.
            jitter: how far brightness, contrast and saturation vary, such as 0.4.
            uneven: let a class with too few images repeat its queries.
        """
        images = self._without_seen(split, shots + (1 if uneven else queries))
        pool = images.pool(split, rotations=rotations, flips=flips, crop=crop, jitter=jitter)
        return images.class_tasks(pool, split, ways, shots, queries, seed, uneven)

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
        """Return batches for classical training, in which a label is the class's index among all `classes`.

        The arguments are those of `tasks`. If there are fewer classes than `ways`, some repeat.
        """
        images = self._without_seen(split, shots + queries)
        pool = images.pool(split, rotations=rotations, flips=flips, crop=crop, jitter=jitter)
        return images.class_batches(pool, split, ways, shots, queries, seed, uneven=False)

    @classmethod
    def from_benchmark(
        cls,
        reader: discovery.Reader,
        wanted: Collection[Split],
        size: int,
        channels: int,
        invert: bool,
        resize: Resize | None,
    ) -> Self:
        """Read a benchmark's files. Its own resize applies only if `resize` is the default, `SQUARE`."""
        check_shape(size, channels)
        found = reader(wanted) if resize is None else discovery.read_by_classes(reader, wanted)
        if not any(found.split.values()):
            raise FewstepError(next(found.absent[split] for split in wanted if split in found.absent))
        if found.zoom and resize == SQUARE:
            resize = Resize("bilinear", shortest_edge=int(size * found.zoom))
        classes = found.images if isinstance(found.images, Mapping) else unpack(found.images, size, channels, resize)
        images = cls(classes, found.split, size, channels, invert, True, resize, found.boxes if resize else None)
        images._absent, images.synsets = found.absent, found.synsets
        return images

    @classmethod
    def _require_cifar(cls, path: str | os.PathLike[str] | None, benchmark: cifar.Benchmark) -> Self:
        images = cls.from_cifar(cifar.download() if path is None else Path(path), benchmark, 32, 3, False, SQUARE)
        if images is None:
            raise FewstepError(f"{path} is not CIFAR-100. Read other class folders with ImageSet.read.")
        return images

    @classmethod
    def from_cifar(
        cls, path: Path, benchmark: cifar.Benchmark, size: int, channels: int, invert: bool, resize: Resize | None
    ) -> Self | None:
        if (found := cifar.read(path, benchmark)) is None:
            return None
        images = cls(*found, size, channels, invert, True, resize)
        # Sort each class's images by their pixels, so that every packaging of CIFAR-100 gives the same tasks.
        pixels = np.asarray(images.values)
        keys = [hashlib.sha256(image.data).digest() for image in pixels]
        order = [row for rows in images.rows.values() for row in sorted(rows, key=keys.__getitem__)]
        images.values, images._identify = pixels[order], images._identify()[order].copy
        images._files = [images._files[row] for row in order] if images._files else ()
        return images

    @functools.cached_property
    def _identities(self) -> Identities:
        return self._identify()

    def identities(self, name: str) -> Identities:
        return self._identities[self.rows[name].start : self.rows[name].stop]

    def file_names(self, name: str, indices: Sequence[int]) -> list[str]:
        return [f"{name}/{self._files[self.rows[name][at]].parts[-1]}" for at in indices] if self._files else []

    def _reorder(self, order: NDArray[np.int64]) -> None:
        self.values = cast(NDArray[np.uint8], Reordered(self.values, order))

    def _without_seen(self, split: Split, least: int) -> Self:
        """Return the set without those images of a held-out split that an earlier split has too."""
        if split not in ("val", "test") or not (found := overlap(self, split, seen_in(self), least)):
            return self
        log.warning("%s", found)
        return self.without(split, found.groups, found.examples)

    def pool(self, split: Split, **changes: Any) -> ImagePool:
        return ImagePool(self.values, self.rows_of(split), self._invert, **changes)

    def rows_of(self, split: Split) -> dict[Any, range]:
        if split in self._absent:
            raise FewstepError(self._absent[split])
        return super().rows_of(split)
