"""How good is the head that `fewstep adapt BACKBONE` chooses, and how honest is what it says of it?

    python benchmarks/choice.py FOLDER [--tracks] [--half 0|1] [--backbone NAME] [--image-size N] [--heads-only]

FOLDER holds class folders. Tasks are 5-way 5-shot with 15 queries per class, and the peer is the nearest mean of the
same features. With --tracks the support set takes whole tracks, and the queries come from other tracks.
"""

import argparse
from collections import defaultdict

import features
import numpy as np
import torch
from machine import describe
from torch import Tensor

from fewstep.analysis import cross_validation
from fewstep.analysis.uncertainty import estimate
from fewstep.deploy.adapters import HeadAdapter
from fewstep.deploy.estimate import estimate as summarize
from fewstep.heads import choices
from fewstep.inputs.images.near_copies import group_near_copies

SHOTS, QUERIES = 5, 15


def candidates(x: Tensor, y: Tensor) -> dict[str, cross_validation.Predict]:
    return {
        name: HeadAdapter(torch.nn.Identity(), x, y, each).predict
        for name, each in choices.candidates("auto", y).items()
    }


def each_head(x: Tensor, y: Tensor, truth: Tensor) -> dict[str, float]:
    """`x` holds the support set, and then the queries."""
    rows, asked = torch.arange(len(y)), torch.arange(len(y), len(x))
    peer = share(torch.cdist(x[asked], x[rows].view(features.WAYS, SHOTS, -1).mean(1)).argmin(1) == truth)
    return {"frozen prototypes": peer} | {
        f"{name}, less the peer": share(head(rows, asked).argmax(1) == truth) - peer
        for name, head in candidates(x, y).items()
    }


def the_choice(x: Tensor, y: Tensor, truth: Tensor, thumbnails: Tensor, peer: float) -> dict[str, float]:
    heads, groups, alone = candidates(x, y), group_near_copies(thumbnails, y), torch.arange(len(y))
    chosen = heads[cross_validation.choose(heads, y, groups)]
    logits, held = chosen(alone, torch.arange(len(y), len(x))), cross_validation.held_out(chosen, y, groups)
    accuracy = share(logits.argmax(1) == truth)
    results = {"the automatic choice": accuracy, "its difference from the peer": accuracy - peer}
    if held is None:
        return results | {"an estimate is given": False}
    printed = summarize(cross_validation.nested(heads, y, groups), y, groups)
    return results | {
        "an estimate is given": True,
        "the printed estimate": printed["mean"],
        "the estimate less the accuracy": printed["mean"] - accuracy,
        "its interval holds the accuracy": printed["low"] <= accuracy <= printed["high"] + 1e-9,
        "the mean probability": (cross_validation.inverse_temperature(held) * logits).softmax(1).amax(1).mean().item(),
        "a right label is named": len(cross_validation.suspects(held)) / len(y),
    }


def is_named(wrong: int, x: Tensor, y: Tensor, thumbnails: Tensor) -> bool:
    spoilt = y.clone()
    spoilt[wrong] = (y[wrong] + 1) % features.WAYS
    heads, groups = candidates(x, spoilt), group_near_copies(thumbnails, spoilt)
    held = cross_validation.held_out(heads[cross_validation.choose(heads, spoilt, groups)], spoilt, groups)
    return held is not None and wrong in dict(cross_validation.suspects(held))


def share(right: Tensor) -> float:
    return right.double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    features.add_arguments(parser, image_size=224)
    parser.add_argument("--heads-only", action="store_true", help="score each candidate, and make no choice")
    arguments = parser.parse_args()
    images, random, results = features.read(arguments), np.random.default_rng(0), defaultdict(list)
    for _ in range(arguments.tasks):
        support, queries = features.draw(random, images, shots=SHOTS)
        queries, wrong = [each[:QUERIES] for each in queries], int(random.integers(features.WAYS * SHOTS))
        x, thumbnails = images.features[np.concatenate(support + queries)], images.thumbnails[np.concatenate(support)]
        y, truth = features.labels(support), features.labels(queries)
        measured = each_head(x, y, truth)
        if not arguments.heads_only:
            measured |= the_choice(x, y, truth, thumbnails, measured["frozen prototypes"])
            measured["a planted wrong label is named"] = is_named(wrong, x, y, thumbnails)
        for name, value in measured.items():
            results[name].append(value)
    print(describe(), vars(arguments), sep="\n")
    for name, values in results.items():
        score = estimate([values])
        print(f"{name:50}{100 * score.mean:6.2f} ± {100 * score.ci95:.2f}")


if __name__ == "__main__":
    main()
