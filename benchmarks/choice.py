"""How good is the head that `fewstep adapt BACKBONE` chooses, and how honest is what it says of it?

    python benchmarks/choice.py FOLDER [--tracks] [--backbone NAME] [--image-size N] [--tasks N]

FOLDER holds class folders. Tasks are 5-way 5-shot with 15 queries per class, and the peer is the nearest mean of the
same normalised features. With --tracks, a file's name starts with its track and "_", and no track is on both sides.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from machine import describe

from fewstep.analysis import cross_validation
from fewstep.analysis.uncertainty import estimate
from fewstep.data.folders import list_classes
from fewstep.data.images import ImageSet
from fewstep.models.hub import read_backbone
from fewstep.workflows.adapters import HeadAdapter, solvers
from fewstep.workflows.frozen import FrozenPool

WAYS, SHOTS, QUERIES = 5, 5, 15


def draw(random: np.random.Generator, tracks: list[str]) -> tuple[list[int], list[int]] | None:
    """One class's support set, in the order of its files, and its queries. They share no track."""
    order = random.permutation(len(tracks)).tolist()
    rank = {track: place for place, track in enumerate(random.permutation(sorted(set(tracks))))}
    order.sort(key=lambda row: rank[tracks[row]])
    used = {tracks[row] for row in order[:SHOTS]}
    others = [row for row in order if tracks[row] not in used]
    return (sorted(order[:SHOTS]), random.permutation(others)[:QUERIES].tolist()) if others else None


def measure(support: torch.Tensor, query: torch.Tensor, truth: torch.Tensor, wrong: int) -> dict[str, float]:
    y, x = torch.arange(WAYS).repeat_interleave(SHOTS), torch.cat([support, query])
    rows, asked = torch.arange(len(y)), torch.arange(len(y), len(x))

    def candidates(labels: torch.Tensor) -> dict[str, cross_validation.Predict]:
        solve = solvers("auto", labels, None)
        return {name: HeadAdapter(torch.nn.Identity(), x, labels, each).predict for name, each in solve.items()}

    heads = candidates(y)
    chosen = heads[cross_validation.choose(heads, y)]
    held, nested = cross_validation.held_out(chosen, y), cross_validation.nested(heads, y)
    sure, guesses = (cross_validation.sharpness(held) * chosen(rows, asked)).softmax(1).max(1)
    accuracy, right = (guesses == truth).double().mean().item(), cross_validation.right(nested)
    low, high = cross_validation.wilson(right, len(y))
    peer = (torch.cdist(query, support.view(WAYS, SHOTS, -1).mean(1)).argmin(1) == truth).double().mean().item()
    alone = {name: (head(rows, asked).argmax(1) == truth).double().mean().item() for name, head in heads.items()}
    spoilt = y.clone()
    spoilt[wrong] = (y[wrong] + 1) % WAYS
    heads = candidates(spoilt)
    found = cross_validation.suspects(cross_validation.held_out(heads[cross_validation.choose(heads, spoilt)], spoilt))
    return {
        "frozen prototypes": peer,
        "the automatic choice": accuracy,
        "their difference": accuracy - peer,
        "the printed estimate": right / len(y),
        "its interval holds the accuracy": low <= accuracy <= high + 1e-9,
        "the mean probability": sure.mean().item(),
        "a planted wrong label is named": wrong in dict(found),
        "a right label is named": len(cross_validation.suspects(held)) / len(y),
    } | {f"{name}, less the peer": value - peer for name, value in alone.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tracks", action="store_true")
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--tasks", type=int, default=300)
    arguments = parser.parse_args()
    classes, size = list_classes(arguments.folder)[0], arguments.image_size
    images = ImageSet(classes, {"test": sorted(classes)}, size, 3, invert=False)
    pool = FrozenPool.of(images, "test", read_backbone(arguments.backbone, size), 0, "cpu")
    features = {name: torch.nn.functional.normalize(pool.take(np.array(rows))) for name, rows in pool.rows.items()}
    tracks = {
        name: [file.parts[-1].partition("_")[0] if arguments.tracks else file.parts[-1] for file in files]
        for name, files in classes.items()
    }
    random, results = np.random.default_rng(0), defaultdict(list)
    while len(results["frozen prototypes"]) < arguments.tasks:
        names = random.choice(sorted(classes), WAYS, replace=False)
        if all(picked := [draw(random, tracks[name]) for name in names]):
            support, query = (
                [features[n][rows[side]] for n, rows in zip(names, picked, strict=True)] for side in (0, 1)
            )
            truth = torch.arange(WAYS).repeat_interleave(torch.tensor([len(each) for each in query]))
            for name, value in measure(torch.cat(support), torch.cat(query), truth, int(random.integers(25))).items():
                results[name].append(value)
    print(describe(), vars(arguments), sep="\n")
    for name, values in results.items():
        score = estimate([values])
        print(f"{name:50}{100 * score.mean:6.2f} ± {100 * score.ci95:.2f}")


if __name__ == "__main__":
    main()
