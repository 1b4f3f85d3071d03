"""Do five meta-learned steps of tuning beat fifteen plain ones on text?

    python benchmarks/learned_text_tuning.py TEXT_FOLDER OUT [--tasks 20]

Each method trains on some of CLINC150's classes, with its defaults. The test has the other classes of CLINC150, and
then Banking77, which is another domain. Tasks are 10-way with 3 shots, because 5-way tasks are too easy.
"""

import argparse
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from machine import describe
from photo_tuning import trial

import fewstep
from fewstep.engine.inference import fast_inference
from fewstep.experiments.build import build_learner
from fewstep.experiments.held_out import held_out_data, open_for_testing
from fewstep.experiments.run import open_run
from fewstep.heads.choices import fit_default
from fewstep.training.intervals import ci95
from fewstep.training.support_tuning import Tuning

METHODS = ("maml", "meta-sgd", "meta-curvature", "gap")
SETTINGS = {"ways": 10, "shots": 3, "queries": 3, "validate_every": 100, "validation_episodes": 4, "test_episodes": 2}
PLAIN = {
    "15 plain steps": ({"steps": 15, "inner_lr": 2e-3}, 0),
    "frozen": ({"steps": 0}, 0),
    "5 plain steps": ({"steps": 5, "inner_lr": 6e-3}, 0),
    "5 plain steps with R_FC": ({"steps": 5, "inner_lr": 6e-3}, 0.02),
}


def accuracy(learner: torch.nn.Module, task: fewstep.Episode, r_fc: float) -> float:
    with trial(r_fc), fast_inference():
        predictor = learner.adapt(task.support_x, task.support_y)
        with torch.no_grad():
            return 100 * (predictor(task.query_x).argmax(1) == task.query_y).double().mean().item()


class WholeEncoder:
    """The tuning of `fewstep adapt`, which changes every weight but the embeddings."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        self.encoder = encoder
        encoder.fold_adapters()

    @torch.no_grad()
    def adapt(self, x: torch.Tensor, y: torch.Tensor) -> Callable:
        tuned = Tuning().tuned(self.encoder, list(x), self.encoder(x), F.one_hot(y).bool(), lambda _: None)
        head = fit_default("logistic", tuned(x), y)
        return lambda queries: head(tuned(queries)).values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--ways", nargs="+", help="the rows to print, each compared with the first")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print(describe())
    for method in METHODS:
        fewstep.train(data=given.folder / "clinc150-train.csv", method=method, out=given.out / method, **SETTINGS)
    run = open_run(given.out / "maml")
    for title, changes in {"CLINC150": {}, "Banking77": {"data": str(given.folder / "banking77-test.csv")}}.items():
        data = held_out_data(open_for_testing(run, changes), "test")
        tasks = list(itertools.islice(data.tasks("test"), given.tasks))
        layout = run.layout()
        ways = {name: (build_learner(run.config.updated(each), layout), r_fc) for name, (each, r_fc) in PLAIN.items()}
        ways["the whole encoder"] = WholeEncoder(build_learner(run.config, layout).model), 0
        ways |= {name: (fewstep.load_learner(given.out / name, checkpoint="latest"), 0) for name in METHODS}
        first = None
        for name in given.ways or ways:
            learner, r_fc = ways[name]
            scores = np.array([accuracy(learner, task, r_fc) for task in tasks])
            gains = scores - (first := scores if first is None else first)
            print(f"{title}, {name}: {scores.mean():.1f}, {gains.mean():+.1f} ± {ci95(gains.tolist()):.1f}", flush=True)


if __name__ == "__main__":
    main()
