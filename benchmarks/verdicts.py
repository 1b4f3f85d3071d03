"""The verdicts on the clustering paper, from the folder that `benchmarks/claims.sh cifar-fs` has filled.

python benchmarks/verdicts.py FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
from machine import describe

from fewstep.analysis.uncertainty import Estimate, estimate

HEADS = ("protonet", "ridge", "svm")
FINE_TUNERS = ("svm", "ridge", "prototypes", "steps")


def show(value: Estimate, unit: float = 1, form: str = "+.2f") -> str:
    return f"{unit * value.mean:{form}} ± {unit * value.ci95:.2f}"


def table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n")


def main(folder: Path) -> None:
    comparison = json.loads((folder / "comparison.json").read_text())
    methods = {entry["method"]: entry for entry in comparison["methods"]}

    def read(method: str, name: str) -> list[dict]:
        return [json.loads((folder / f"{method}-seed{seed}" / name).read_text()) for seed in comparison["seeds"]]

    def scores(method: str, tuner: str = "own") -> np.ndarray:
        return np.array([kept["scores"][tuner]["values"] for kept in read(method, "scores.json")], dtype=float)

    def measured(method: str, key: str) -> np.ndarray:
        """One row, so that the interval is over the seeds."""
        return np.array([[diagnosis[key] for diagnosis in read(method, "diagnosis.json")]])

    def gain(first: str, second: str, tuner: str = "own") -> str:
        return show(estimate(scores(first, tuner) - scores(second, tuner)), 100)

    def tighter(method: str, key: str) -> str:
        return show(estimate(measured(method, key) - measured("classical", key)))

    print(describe())
    rows = [
        [
            method,
            show(estimate(scores(method)), 100, ".2f"),
            *(f"{100 * scores(method, tuner).mean():.1f}" for tuner in FINE_TUNERS),
            *(f"{measured(method, key).mean():.2f}" for key in ("r_fc", "r_hv", "epsilon", "travel_filter_normalized")),
            f"{entry['cpu_seconds']:.0f}",
        ]
        for method, entry in methods.items()
    ]
    table("All", ["method", "own", *FINE_TUNERS, "R_FC", "R_HV", "ε", "travel", "CPU seconds"], rows)
    rows = [[method, *(gain(method, "classical", tuner) for tuner in FINE_TUNERS)] for method in HEADS]
    table("1. Points over classical", ["extractor", *FINE_TUNERS], rows)
    rows = [[method, tighter(method, "r_fc"), tighter(method, "r_hv")] for method in methods if method != "classical"]
    table("2. Clustering less classical's", ["extractor", "R_FC", "R_HV"], rows)
    rows = [[m, *(gain(m, "classical", tuner) for tuner in FINE_TUNERS)] for m in ("classical-fc", "classical-hv")]
    table("3. Points over classical", ["extractor", *FINE_TUNERS], rows)
    rows = [
        [pair["first"], pair["second"], f"{100 * at['validation']:.1f}", *(f"{s:.0f}" for s in at["cpu_seconds"])]
        for pair in comparison["differences"]
        if pair["first"].startswith("classical") and pair["second"] in HEADS and (at := pair["equal_at"])
    ]
    table("4. CPU seconds to equal validation accuracy", ["first", "second", "accuracy", "first", "second"], rows)
    table("5. Points over Reptile", ["method", "own"], [["reptile-wc", gain("reptile-wc", "reptile")]])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
