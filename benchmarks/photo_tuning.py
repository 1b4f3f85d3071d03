"""What tuning on the support set gains over the frozen backbone, on the same 5-way tasks.

    python benchmarks/photo_tuning.py FOLDER [WAY...] [--tracks] [--half 0|1] [--image-size N] [--tasks N] [--shots K]

FOLDER holds class folders. A WAY is a run's folder, or settings of plain tuning, such as
steps=5,lr=4e-3. Three more are for trials: r_fc=0.1 adds R_FC to the loss, views=0.5 weakens the random views, and
side=168 raises the limit on the size at which images are tuned.
The default is `fewstep adapt`'s tuning. The peer is `adapt --no-tune`, with its choice of a head. The tuned side skips
cross-validation, which would take five times as long, unless you give --whole. See features.py.
"""

import argparse
import contextlib
import copy
import functools
import json
import logging
import resource
import sys
import time
from pathlib import Path
from unittest import mock

import features
import numpy as np
import torch
from machine import describe

import fewstep
from fewstep import measures
from fewstep.deploy.selection import mean_cosine
from fewstep.engine.allocator import keep_freed_memory
from fewstep.engine.inference import fast_inference
from fewstep.learners import tuning
from fewstep.learners.tuning import TuningLearner
from fewstep.training.intervals import ci95

QUERIES = 10
TRIALS = ("r_fc", "views", "side")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    features.add_arguments(parser, image_size=112)
    parser.add_argument("ways", nargs="*", default=["default"])
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--whole", action="store_true", help="call fewstep.adapt, with its estimate")
    given = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)
    keep_freed_memory()
    classes, files = features.listed(given)
    images, random = features.Images(torch.empty(0), torch.empty(0), classes), np.random.default_rng(0)
    backbone = fewstep.models.pretrained(given.backbone, image_size=given.image_size)
    learners = {way: _learner(way, backbone) for way in given.ways}
    scores: dict[str, list[float]] = {way: [] for way in ("frozen", *given.ways)}
    seconds = dict.fromkeys(scores, 0.0)
    flattery: dict[str, list[float]] = {way: [] for way in scores}  # the printed estimate minus the accuracy
    for _ in range(given.tasks):
        support, queries = features.draw(random, images, shots=given.shots)
        queries = [each[:QUERIES] for each in queries]
        known, asked = ([files[row].location for row in np.concatenate(each)] for each in (support, queries))
        y, truth = features.labels(support), features.labels(queries)
        for way in scores:
            started = time.perf_counter()
            if way == "frozen" or given.whole:
                tune = False if way == "frozen" else None
                model = fewstep.adapt(given.backbone, known, y, image_size=given.image_size, tune=tune)
                inputs = model.format
                x, questions = (inputs.tensor(np.stack([inputs.pixels(f, f) for f in part])) for part in (known, asked))
            else:
                with fast_inference(), trial(**{n: v for n, v in _settings(way).items() if n in TRIALS}):
                    model = learners[way].adapt(x, y)
            seconds[way] += (time.perf_counter() - started) / given.tasks
            with torch.no_grad(), fast_inference():
                scores[way].append(100 * (model(questions).argmax(1) == truth).double().mean().item())
                if way == "frozen":
                    cosine = mean_cosine(model.extractor(x), y)
            if (estimate := getattr(model, "summary", {}).get("mean")) is not None:
                flattery[way].append(100 * estimate - scores[way][-1])
        print(
            {way: values[-1] for way, values in scores.items()},
            f"mean cosine {cosine:.2f}",
            file=sys.stderr,
            flush=True,
        )
    print(describe(), vars(given), f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB", sep="\n")
    for way, values in scores.items():
        gains, last = (np.subtract(values, scores[other]).tolist() for other in ("frozen", given.ways[0]))
        print(
            f"{way}: {np.mean(values):.1f} ± {ci95(values):.1f}, gain {np.mean(gains):+.1f} ± {ci95(gains):.1f}, over "
            f"the first way {np.mean(last):+.1f} ± {ci95(last):.1f}, {seconds[way]:.1f} s"
        )
        if len(errors := flattery[way]) > 1:
            print(f"  estimate minus accuracy: {np.mean(errors):+.1f} ± {ci95(errors):.1f} on {len(errors)} tasks")


def _learner(way: str, backbone: torch.nn.Module) -> torch.nn.Module:
    if Path(way).is_dir():
        return fewstep.load_learner(way, checkpoint="latest")  # the best may be the untrained one
    settings = {name: value for name, value in _settings(way).items() if name not in TRIALS}
    return TuningLearner(copy.deepcopy(backbone), **settings)


def _settings(way: str) -> dict:
    return {name: json.loads(value) for name, value in (each.split("=") for each in way.split(",") if "=" in each)}


def trial(r_fc: float = 0, views: float = 1, side: int = 112) -> contextlib.AbstractContextManager:
    plain = tuning.prototype_loss

    def loss(x: torch.Tensor, members: torch.Tensor) -> torch.Tensor:
        return plain(x, members) + r_fc * measures.r_fc(x, members.int().argmax(1))

    weaker = functools.partial(tuning.random_views, strength=views)
    return mock.patch.multiple(tuning, prototype_loss=loss if r_fc else plain, random_views=weaker, _SIDES=(56, side))


if __name__ == "__main__":
    main()
