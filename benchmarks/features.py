"""Class folders as `fewstep adapt` sees them, with the features kept in fewstep's cache, and tasks drawn from them."""

import argparse
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import fewstep
from fewstep.data.caching import cached_array
from fewstep.data.images.decoding import decode_all
from fewstep.data.images.folders import list_classes
from fewstep.engine.inference import fast_inference

WAYS = 5


class Images(NamedTuple):
    features: torch.Tensor
    thumbnails: torch.Tensor
    classes: list[list[np.ndarray]]  # the rows of each track of each class. Without --tracks, a track is one image


def add_arguments(parser: argparse.ArgumentParser, image_size: int) -> None:
    parser.add_argument("folder", type=Path, help="of class folders")
    parser.add_argument("--tracks", action="store_true", help='a file\'s name starts with its track and "_"')
    parser.add_argument("--half", type=int, choices=(0, 1), help="every other class, from the first or the second")
    parser.add_argument("--images", type=int, help="the most to take from each class")
    parser.add_argument("--backbone", default="facebook/dinov2-small", help="or a run with a head")
    parser.add_argument("--image-size", type=int, default=image_size, help="a run keeps its own")
    parser.add_argument("--tasks", type=int, default=300)


def listed(arguments: argparse.Namespace) -> tuple[list[list[np.ndarray]], list]:
    """The rows of each track of each class, and the file of each row."""
    found, classes, files = list_classes(arguments.folder)[0], [], []
    for name in sorted(found) if arguments.half is None else sorted(found)[arguments.half :: 2]:
        own = found[name][: arguments.images]
        tracks = np.array([file.parts[-1].partition("_")[0] if arguments.tracks else file.parts[-1] for file in own])
        classes.append([len(files) + np.flatnonzero(tracks == track) for track in np.unique(tracks)])
        files += own
    return classes, files


def read(arguments: argparse.Namespace) -> Images:
    classes, files = listed(arguments)
    size, first = None if Path(arguments.backbone).is_dir() else arguments.image_size, [files[0], files[-1]]
    model = fewstep.adapt(
        arguments.backbone, [file.location for file in first], [0, 1], method="prototypes", image_size=size, tune=False
    )
    weights = hashlib.sha256(
        b"".join(each.numpy().tobytes() for each in model.extractor.state_dict().values())
    ).hexdigest()
    return Images(torch.tensor(_features(model, weights, files)), torch.tensor(decode_all(files, 32, 3)), classes)


def _features(model: fewstep.Model, weights: str, files: list) -> np.ndarray:
    inputs = model.format

    def parts() -> Iterator[np.ndarray]:
        for start in range(0, len(files), 16):
            pixels = np.stack([inputs.pixels(file.location, file.location) for file in files[start : start + 16]])
            with torch.no_grad(), fast_inference():
                part = model.extractor(model.encoder(inputs.tensor(pixels)))
            yield part.numpy()

    return cached_array("features", (weights, inputs, [file.stamp for file in files]), len(files), parts)


def draw(
    random: np.random.Generator, images: Images, shots: int = 0, tracks: int = 0, frames: bool = False
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The rows of the support set and of the queries, for each of five classes. No track is on both sides.

    The support set takes whole tracks until it has `shots` images. Or else it takes a number of `tracks`: one image of
    each, or with `frames` all the images of tracks that have several.
    """

    def usable(track: np.ndarray) -> bool:
        return len(track) > 1 or not frames

    classes = [each for each in images.classes if sum(map(usable, each)) >= tracks and len(each) > tracks]
    support, queries = [], []
    for label in random.choice(len(classes), WAYS, replace=False):
        shuffled = [random.permutation(classes[label][at]) for at in random.permutation(len(classes[label]))]
        if shots:
            rows = np.concatenate(shuffled)[:shots]
        else:
            rows = np.concatenate([track if frames else track[:1] for track in shuffled if usable(track)][:tracks])
        support.append(random.permutation(rows))  # so that the order tells nothing of the tracks
        queries.append(random.permutation(np.concatenate([t for t in shuffled if not np.isin(t, rows).any()])))
    return support, queries


def labels(rows: list[np.ndarray]) -> torch.Tensor:
    return torch.arange(len(rows)).repeat_interleave(torch.tensor([len(each) for each in rows]))
