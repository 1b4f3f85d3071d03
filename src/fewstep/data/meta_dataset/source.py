"""One source of Meta-Dataset's episodes."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fewstep.data.digests import Identities
from fewstep.data.groups import ranges
from fewstep.data.images.decoding import decode
from fewstep.data.images.folders import without_held_out
from fewstep.data.images.identities import identify_files, identify_once, thumbnail
from fewstep.data.images.image_set import ImageSet
from fewstep.data.images.sources import ImageFile
from fewstep.data.meta_dataset.records import Records
from fewstep.data.stream import Split
from fewstep.resizing import CORNERS, Resize

MAX_IDENTIFIED = 2500  # records of one class. Quick Draw has 50 million in all

Images = Sequence[ImageFile] | NDArray[np.uint8]  # files to decode, or (images, channels, size, size)


@dataclass(frozen=True)
class Source:
    """The classes of one data set, their split, and the groups of classes that an episode stays within.

    Attributes:
        split: empty where the source has none of its own.
        groups: Omniglot's alphabets, or the leaves under each inner node of ImageNet's graph. Empty for no limit.
        whole_groups: an episode takes all the classes of its group, as far as they fit.
        invert: the files are dark on light, and Meta-Dataset has them light on dark.
        decoded: the `ImageSet` that the classes come from, if they are arrays.
    """

    classes: Mapping[str, Images]
    split: Mapping[Split, Sequence[str]] = field(default_factory=dict)
    groups: Sequence[Sequence[str]] = ()
    whole_groups: bool = False
    invert: bool = False
    decoded: ImageSet | None = None

    def pixels(
        self, name: str, index: int, size: int, channels: int, resize: Resize | None = CORNERS
    ) -> NDArray[np.uint8]:
        image = self.classes[name][index]
        pixels = decode(image, size, channels, resize or CORNERS) if isinstance(image, ImageFile) else np.array(image)
        return 255 - pixels if self.invert else pixels

    def for_split(self, split: Mapping[Split, Sequence[str]]) -> "Source":
        """Return a copy whose training classes lack the images that lie in a val or test folder."""
        listed = {name: files for name, files in self.classes.items() if isinstance(files, list)}
        return replace(self, classes={**self.classes, **without_held_out(listed, split)})

    def fingerprint(self, name: str) -> str:
        """Hash a class's size and its first image only, since a source may be too large to read."""
        first = self.classes[name][0]
        contents = first.read() if isinstance(first, ImageFile) else first.tobytes()
        return hashlib.sha256(b"%d %b" % (len(self.classes[name]), contents)).hexdigest()[:16]

    def identities(self, name: str) -> Identities:
        images = self.classes[name]
        if self.decoded is not None:
            return self.decoded.identities(name)
        if not isinstance(images, Records):
            return self._identities[name]
        count = min(len(images), MAX_IDENTIFIED)
        return identify_once((images.stamp, count), count, lambda: (thumbnail(images[at]) for at in range(count)))

    @functools.cached_property
    def _identities(self) -> dict[str, Identities]:
        identities = identify_files([file for files in self.classes.values() for file in files])
        rows = ranges({name: len(files) for name, files in self.classes.items()})
        return {name: identities[each.start : each.stop] for name, each in rows.items()}
