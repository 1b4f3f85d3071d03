"""Reading the labelled images that a model is adapted to."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fewstep.data.examples import pairs
from fewstep.data.images import folders, manifest
from fewstep.data.images.decoding import decode_all
from fewstep.data.images.sources import SUFFIXES
from fewstep.data.tables.table_files import is_table, open_table
from fewstep.deploy.images import Images
from fewstep.errors import FewstepError
from fewstep.experiments.config import Config
from fewstep.experiments.datasets import Layout
from fewstep.experiments.support import Support, without_copies
from fewstep.models.hub import Backbone
from fewstep.resizing import CORNERS, SQUARE

_THUMBNAILS = Images(32, 3, invert=False, resize=SQUARE)  # for finding near copies, whatever the model sees


def images_of_backbone(backbone: Backbone, size: int) -> Images:
    return Images(size, 3, invert=False, resize=backbone.resize)


def images_of_run(config: Config, layout: Layout) -> Images:
    """A Meta-Dataset run of format version 1 has no record of its resizing, which was always the same."""
    resize = layout.resize or (CORNERS if config.varying else None)
    return Images(config.image_size, config.channels, config.invert, resize)


def read_images(inputs: Images, examples: Any, labels: Iterable[Any] | None, target: str) -> Support:
    in_files = isinstance(examples, str | os.PathLike)
    support = _files(inputs, Path(examples), target) if in_files else _in_memory(inputs, examples, labels)
    digests = (hashlib.sha256(pixels.tobytes()).digest() for pixels in support.values)
    folders.check_copies_agree(zip(digests, support.answers, support.names, strict=True))
    return without_copies(support)


def _in_memory(inputs: Images, examples: Any, labels: Iterable[Any] | None) -> Support:
    given, answers = pairs(examples, labels)
    if any(isinstance(label, float) for label in answers):
        manifest.check_classes(map(str, answers), "The labels")
    names = [
        os.fspath(each) if isinstance(each, str | os.PathLike) else f"Image {n}" for n, each in enumerate(given, 1)
    ]
    pixels, thumbnails = (
        np.stack([form.pixels(each, name) for each, name in zip(given, names, strict=True)])
        for form in (inputs, _THUMBNAILS)
    )
    return Support(inputs, pixels, list(range(len(names))), names, answers, thumbnails=thumbnails)


def _files(inputs: Images, path: Path, target: str) -> Support:
    if path.suffix.lower() in SUFFIXES and path.is_file():
        raise FewstepError(f"{path} is one image. Give a folder that holds a folder for each class.")
    if is_table(path):
        classes = manifest.list_classes(open_table(path, [target] if target else []), target)
    else:
        classes = folders.list_classes(path, strict=True)[0]
    files = [file for name in sorted(classes) for file in classes[name]]
    labels = [name for name in sorted(classes) for _ in classes[name]]
    pixels, thumbnails = (decode_all(files, form.size, form.channels, form.resize) for form in (inputs, _THUMBNAILS))
    names = [file.location for file in files]
    return Support(inputs, pixels, list(range(len(files))), names, labels, thumbnails=thumbnails)
