"""Drawing tasks from what a pretrained trunk gives, which is computed once for each image and kept on disk."""

import functools
import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fewstep.data.caching import cached_array
from fewstep.data.class_tasks import Pool
from fewstep.data.groups import ranges
from fewstep.data.images.image_set import ImageSet
from fewstep.data.stream import SPLIT_WORDS, Split
from fewstep.devices import exact_cudnn
from fewstep.engine.inference import fast_inference
from fewstep.models.hub import Backbone
from fewstep.models.pretrained_net import Pretrained
from fewstep.training.trainer import usable_device

log = logging.getLogger("fewstep")

_VERSION = 1  # part of the cache's key: raise it when a trunk gives other values
_BATCH = 16


@dataclass(frozen=True)
class FrozenPool(Pool):
    """Nothing is computed until the first draw, so a mistake elsewhere is reported first."""

    noun = "image"
    images: ImageSet
    split: Split
    backbone: Backbone
    blocks: int
    device: str

    @classmethod
    def of(cls, images: ImageSet, split: Split, backbone: Backbone, blocks: int, device: str) -> "FrozenPool":
        rows = ranges({name: len(each) for name, each in images.rows_of(split).items()})
        return cls(np.empty(0), rows, images, split, backbone, blocks, device)

    def take(self, rows: NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(self._features[rows])

    @functools.cached_property
    def _features(self) -> NDArray[Any]:
        model = Pretrained(self.backbone.architecture, self.backbone.weights, None, self.blocks)
        weights = hashlib.sha256()
        for tensor in model.body[: model.frozen].parameters():
            weights.update(tensor.contiguous().numpy().data)
        pool = self.images.pool(self.split)
        rows = np.concatenate(list(pool.rows.values()))

        def parts() -> Iterator[NDArray[Any]]:
            device = usable_device(self.device)
            model.to(device)
            for start in range(0, len(rows), _BATCH):
                with torch.no_grad(), exact_cudnn(), fast_inference():
                    part = model.trunk(pool.take(rows[start : start + _BATCH]).to(device)).numpy(force=True)
                if start == 0:
                    text = "Computing the frozen features of %s %s images, once. They take %.0f MB in the cache."
                    log.info(text, f"{len(rows):,}", SPLIT_WORDS[self.split], len(rows) * part[0].nbytes / 1e6)
                yield part

        pixels = [self.images.fingerprints()[name] for name in pool.rows]
        key = (_VERSION, self.backbone.architecture, weights.hexdigest(), pool.invert, pixels)
        return cached_array("features", key, len(rows), parts)
