"""How far is the estimate of `fewstep adapt` from the truth, when the support set has near copies and when it has none?

    python benchmarks/near_copies.py FOLDER [--tracks] [--half 0|1] [--backbone NAME] [--thresholds T...]

The truth is the accuracy on all the images of other tracks, with classes counted equally. For each way to draw a 5-way
support set, this prints the truth, and then how often an estimate is given and its mean error in points: without
groups, with the groups found from the pixels, and with the true tracks as groups. File names serve only for the truth
and the true tracks. The head is the default discriminant; choice.py has the automatic choice.
"""

import argparse

import features
import numpy as np
import torch
from machine import describe

from fewstep.analysis import cross_validation
from fewstep.analysis.uncertainty import estimate
from fewstep.heads import balanced
from fewstep.inputs.images.near_copies import THRESHOLD, group_near_copies

OF_TRACKS = {
    "5 images, track by track": {"shots": 5},
    "15 images, track by track": {"shots": 15},
    **{f"all frames of {count} track(s)": {"tracks": count, "frames": True} for count in (1, 2, 3, 5)},
    **{f"one frame of {count} tracks": {"tracks": count} for count in (2, 3, 5)},
}
OF_PHOTOS = {f"{count} images": {"shots": count} for count in (2, 3, 5, 15)}


def measure(images: features.Images, support: list, queries: list, thresholds: list[float]) -> tuple[float, list]:
    """The truth, and the estimate under each grouping, or None."""
    rows, y = np.concatenate(support), features.labels(support)
    x, everything = images.features[rows], torch.arange(len(y))
    rule = balanced.discriminant(1, x, y)
    truth = np.mean([(rule(images.features[each]).argmax(1) == n).double().mean() for n, each in enumerate(queries)])
    tracks = [track for each in images.classes for track in each]
    track_of = torch.arange(len(tracks)).repeat_interleave(torch.tensor([len(track) for track in tracks]))
    found = [group_near_copies(images.thumbnails[rows], y, threshold) for threshold in thresholds]

    def predict(fitted: torch.Tensor, tested: torch.Tensor) -> torch.Tensor:
        return balanced.discriminant(1, x[fitted], y[fitted])(x[tested])

    held = [cross_validation.held_out(predict, y, groups) for groups in (everything, *found, track_of[rows])]
    return float(truth), [each and cross_validation.accuracy(each) for each in held]


def cell(truths: tuple[float, ...], estimates: tuple[float | None, ...]) -> str:
    errors = [value - truth for value, truth in zip(estimates, truths, strict=True) if value is not None]
    given = f"{len(errors) / len(truths):4.0%}"
    if len(errors) < 2:
        return given
    score = estimate([errors])
    return f"{given} {100 * score.mean:+5.1f} ± {100 * score.ci95:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    features.add_arguments(parser, image_size=112)
    parser.add_argument("--thresholds", type=float, nargs="+", default=[THRESHOLD])
    arguments = parser.parse_args()
    images = features.read(arguments)
    print(describe(), vars(arguments), sep="\n")
    columns = ["no groups", *(f"threshold {each}" for each in arguments.thresholds), "true tracks"]
    print(f"{'each class has':28}truth", *(f"{column:18}" for column in columns))
    for name, how in (OF_TRACKS if arguments.tracks else OF_PHOTOS).items():
        random = np.random.default_rng(0)
        tasks = (features.draw(random, images, **how) for _ in range(arguments.tasks))
        truths, estimates = zip(*(measure(images, *task, arguments.thresholds) for task in tasks), strict=True)
        cells = (f"{cell(truths, column):18}" for column in zip(*estimates, strict=True))
        print(f"{name:28}{100 * np.mean(truths):5.1f}", *cells, flush=True)


if __name__ == "__main__":
    main()
