"""Several sources as one set of classes, each named source/class."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data.class_tasks import Pool
from fewstep.data.digests import Identities
from fewstep.data.groups import assign_splits
from fewstep.data.images.image_set import ImageGroups
from fewstep.data.meta_dataset.source import Source
from fewstep.data.stream import SPLIT_WORDS, SPLITS, Split
from fewstep.errors import FewstepError, option
from fewstep.resizing import Resize

CACHE_BYTES = 2**28  # the size of the in-memory cache of decoded images


class Mixture(ImageGroups):
    """The classes of several sources. A source that does not train gives its test classes, or all if it has no split.

    Attributes:
        seen: the names of the sources that train.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        training: Collection[str],
        size: int,
        channels: int,
        split_seed: int,
        held_out: int,
        resize: Resize | None,
    ) -> None:
        splits: dict[str, Mapping[Split, Sequence[str]]] = {}
        for name, source in sources.items():
            own = {part: list(names) for part, names in source.split.items()}
            if name in training:
                splits[name] = assign_splits(source.classes, own, split_seed, held_out)
            else:
                splits[name] = own if "test" in own else {"test": sorted(source.classes)}
        if resize is not None:  # a run of format version 1 has none, and pooled its split folders
            sources = {name: source.for_split(splits[name]) for name, source in sources.items()}
        self.seen = {name for name in training if splits[name]["train"]}
        # Other sources validate only if the training sources have no validation classes, as with ilsvrc_2012_v2.
        validating = self.seen if any(splits[name]["val"] for name in self.seen) else sources.keys()
        sources_by_split = {"train": self.seen, "val": validating, "test": sources.keys()}
        super().__init__(
            {f"{name}/{each}": len(images) for name in sources for each, images in sources[name].classes.items()},
            {
                part: [
                    f"{name}/{each}" for name in sorted(sources_by_split[part]) for each in splits[name].get(part, ())
                ]
                for part in SPLITS
            },
        )
        self.sources = dict(sources)
        self._kept: Mapping[str, NDArray[np.int64]] = {}  # for a class that has lost images, the indices of the rest
        self.synsets = {
            f"{name}/{each}": synset
            for name, source in sources.items()
            for each, synset in (source.decoded.synsets if source.decoded else {}).items()
        }

        @functools.lru_cache(CACHE_BYTES // (channels * size**2 + 500))
        def pixels(name: str, index: int) -> NDArray[np.uint8]:
            source, _, own = name.partition("/")
            return sources[source].pixels(own, index, size, channels, resize)

        self._pixels = pixels

    def size_of(self, name: str) -> int:
        return len(self.rows[name])

    def images(self, wanted: Iterable[tuple[str, int]]) -> torch.Tensor:
        """Return (images, channels, size, size) from 0 to 1, for pairs of a class name and an index in that class."""
        indices = ((name, self._kept[name][index] if name in self._kept else index) for name, index in wanted)
        return torch.from_numpy(np.stack([self._pixels(name, int(index)) for name, index in indices])).float() / 255

    def by_source(self, split: Split) -> dict[str, list[str]]:
        """Return the split's classes, grouped by source."""
        classes: dict[str, list[str]] = {}
        for name in self.split[split]:
            classes.setdefault(source_of(name), []).append(name)
        if not classes:
            raise FewstepError(
                f"None of the sources ({', '.join(self.sources)}) has {SPLIT_WORDS[split]} classes that this run may "
                f"use. Give {option('data')} a folder with more sources, or choose others with "
                f"{option('train_sources')} or {option('test_sources')}."
            )
        return classes

    def pool(self, split: Split) -> Pool:
        return _LazyPool(np.empty(0), self.rows_of(split), self)

    def fingerprints(self) -> dict[str, str]:
        for name in (name for names in self.split.values() for name in names if name not in self._hashes):
            source, _, own = name.partition("/")
            self._hashes[name] = self.sources[source].fingerprint(own)
        return self._hashes

    def identities(self, name: str) -> Identities:
        source, _, own = name.partition("/")
        return self.sources[source].identities(own)

    def _keep(self, kept: Mapping[str, NDArray[np.int64]]) -> None:
        self._kept = {**self._kept, **kept}


def source_of(name: str) -> str:
    return name.partition("/")[0]


@dataclass(frozen=True)
class _LazyPool(Pool):
    noun = "image"
    mixture: Mixture

    def take(self, rows: NDArray[np.int64]) -> torch.Tensor:
        names = sorted(self.rows, key=lambda name: self.rows[name].start)
        starts = [self.rows[name].start for name in names]
        indices = np.searchsorted(starts, rows.ravel(), side="right") - 1
        wanted = ((names[index], row - starts[index]) for index, row in zip(indices, rows.ravel(), strict=True))
        return self.mixture.images(wanted).unflatten(0, rows.shape)
