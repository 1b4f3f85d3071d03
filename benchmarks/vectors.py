"""How does `fewstep.adapt("vectors", x, y)` compare with scikit-learn's logistic regression and nearest centroids?

    python benchmarks/vectors.py [FILE.npz] [--shots 1 5 20] [--draws 20]

The default data is scikit-learn's digits, and classifiers.py makes files of embeddings. Each draw takes `shots`
examples of every class, and tests on all the rest. Both sides choose their settings by five-fold cross-validation on
the support set. With one shot there is nothing to hold out, so each uses its default.
"""

import argparse
import warnings
from collections import defaultdict

import numpy as np
import torch
from machine import describe
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.neighbors import NearestCentroid

import fewstep
from fewstep.training.intervals import ci95

COSTS = np.logspace(-1, 7, 9)  # for features with a mean squared norm of 1
DEFAULT_COST = 1e3


def scores(x: np.ndarray, y: np.ndarray, support: np.ndarray, shots: int) -> dict[str, float]:
    queries = np.setdiff1d(np.arange(len(y)), support)
    model = fewstep.adapt("vectors", x[support], y[support], classify=True)
    guesses = {"fewstep": np.array(model.classes)[model(torch.tensor(x[queries]).float()).argmax(1)]}
    scaled = (x - x[support].mean(0)) / np.sqrt(x[support].var(0).sum())  # as fewstep's heads do
    logistic = LogisticRegression(C=DEFAULT_COST, max_iter=1000)
    if shots > 1:
        logistic = LogisticRegressionCV(Cs=COSTS, cv=min(5, shots), scoring="neg_log_loss", max_iter=1000)
    for name, other in {"logistic regression": logistic, "nearest centroids": NearestCentroid()}.items():
        guesses[name] = other.fit(scaled[support], y[support]).predict(scaled[queries])
    found = {name: (guess == y[queries]).mean() for name, guess in guesses.items()}
    found["fewstep less logistic regression"] = found["fewstep"] - found["logistic regression"]
    return found if model.summary["mean"] is None else found | {"fewstep's own estimate": model.summary["mean"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="with the arrays x and y")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5, 20])
    parser.add_argument("--draws", type=int, default=20)
    arguments = parser.parse_args()
    x, y = (np.load(arguments.file)[name] for name in "xy") if arguments.file else load_digits(return_X_y=True)
    warnings.filterwarnings("ignore", module="sklearn")  # about constant features, and classes of one example
    print(describe())
    for shots in arguments.shots:
        random, results = np.random.default_rng(shots), defaultdict(list)
        for _ in range(arguments.draws):
            support = np.concatenate([random.permutation(np.flatnonzero(y == label))[:shots] for label in np.unique(y)])
            for name, score in scores(x, y, support, shots).items():
                results[name].append(score)
        for name, values in results.items():
            print(f"{shots:3} shots  {name:36}{100 * np.mean(values):6.1f} ± {100 * ci95(values):.1f}")


if __name__ == "__main__":
    main()
