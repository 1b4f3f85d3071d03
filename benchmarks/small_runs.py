"""Short experiments with the methods that take gradient steps, for results.csv and trials.csv. Every run resumes.

    python benchmarks/small_runs.py PART... --data SETS --out FOLDER [--seeds 0 1 2] [--jobs 2]

SETS has the folders omniglot, cifar100, cub20 and gtsrb. Runs take one core each.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from machine import describe
from score_tables import percent, table

from fewstep.analysis.uncertainty import estimate
from fewstep.engine.allocator import keep_freed_memory
from fewstep.experiments.held_out import held_out_data, open_for_testing
from fewstep.experiments.methods import MAML_FAMILY
from fewstep.experiments.run import open_run

Runs = dict[str, list[Path]]  # a folder for each seed


def fewstep(*arguments: object) -> str:
    """A run that fails says why, and the others go on."""
    command, environment = [sys.executable, "-m", "fewstep", *map(str, arguments)], {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=False).stdout


def train(part: str, common: str, runs: Mapping[str, str], seeds: Sequence[int] = ()) -> Runs:
    """In the flags, {data}, {out} and {seed} are filled in."""
    out, seeds = options.out / part, seeds or options.seeds

    def one(job: tuple[int, str]) -> None:
        seed, name = job
        if not (out / f"{name}-seed{seed}" / "report.html").exists():
            flags = [word.format(data=options.data, out=out, seed=seed) for word in f"{common} {runs[name]}".split()]
            fewstep("train", *flags, "--seed", seed, "--out", out / f"{name}-seed{seed}")

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(one, [(seed, name) for seed in seeds for name in runs]))
    return {name: [out / f"{name}-seed{seed}" for seed in seeds] for name in runs}


def methods(names: Iterable[str]) -> dict[str, str]:
    return {name: f"--method {name}" for name in names}


def own(folders: Sequence[Path]) -> np.ndarray:
    """(seeds, test tasks)."""
    kept = [json.loads((folder / "scores.json").read_text()) for folder in folders]
    return np.array([each["scores"]["own"]["values"] for each in kept], float)


def diverged(folders: Sequence[Path]) -> bool:
    return not all((folder / "scores.json").exists() for folder in folders)


def seconds(folders: Sequence[Path]) -> str:
    last = [json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1]) for folder in folders]
    return f"{np.mean([row['cpu_seconds'] for row in last]):.0f}"


def error(scores: np.ndarray) -> str:
    found = estimate(scores)
    return f"{found.mean:#.2g} ± {found.ci95:#.2g}"


def show(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(table(header, rows), flush=True)


def omniglot() -> None:
    runs = train("omniglot", "omniglot --data {data}/omniglot --iterations 200", methods(MAML_FAMILY), [0])
    show(["Method", "Accuracy", "CPU seconds"], [[f"`{n}`", percent(own(f)), seconds(f)] for n, f in runs.items()])


CAUSES = {
    "gap": "",
    "all-layers": "--preconditioned *",
    "summed-loss": "--inner-lr 0.1",  # a sum over ten points is ten times their mean, and Adam undoes it outside
    "100-queries": "--queries 100",
    "detached": "--gradient detached",
    "small-tau": "--tau 1e-4",
}


def causes() -> None:
    runs = train("sinusoid/10", "sinusoid-paper-10shot", CAUSES, [0])
    show(["", "MSE"], [[n, "diverged" if diverged(f) else error(own(f))] for n, f in runs.items()])


def best() -> None:
    runs = train("best", "sinusoid-best", {f"{k}-shot": f"--shots {k}" for k in (5, 10, 20)})
    rows = [[n, error(own(f)), f"{own(f).mean(1).max():#.2g}", seconds(f)] for n, f in runs.items()]
    show(["", "MSE", "The worst seed", "CPU seconds"], rows)


def meta_dataset() -> None:
    common = "meta-dataset --data {data} --train-sources omniglot cifar100 --test-sources cub20 gtsrb --iterations 600"
    runs = train("meta-dataset", f"{common} --test-episodes 800", methods(["proto-maml", "gap-proto-maml"]))
    sources = held_out_data(open_for_testing(open_run(runs["proto-maml"][0]), {}), "test").tasks("test").names

    def row(name: str, scores: np.ndarray, sign: str = "") -> list[str]:
        """The sources take turns."""
        turns = scores.reshape(len(scores), -1, len(sources))
        return [name, *(percent(turns[:, :, at], sign) for at in range(len(sources))), percent(turns.mean(2), sign)]

    difference = row("difference", own(runs["gap-proto-maml"]) - own(runs["proto-maml"]), "+")
    show(["", *sources, "mean"], [*(row(name, own(folders)) for name, folders in runs.items()), difference])


def hybrid() -> None:
    common = "cifar-fs --data {data}/cifar100 --backbone r2d2 --width 16 --optimizer adam"
    runs = train("hybrid", common, {"start": "--method classical-fc --iterations 2000 --lr 3e-3 --coefficient 0.03"})
    after = "--init {out}/start-seed{seed} --iterations 1000 --validate-every 200 --normalization running"
    after += " --lr 1.5e-3 --inner-lr 0.005 --logit-scale 0.01"
    runs |= train("hybrid", f"{common} {after}", methods(["gap-proto-maml", "proto-maml"]))
    ours = own(runs["gap-proto-maml"])
    rows = [[name, percent(own(f)), percent(ours - own(f), "+"), seconds(f)] for name, f in runs.items()]
    show(["", "Accuracy", "gap-proto-maml's lead", "CPU seconds"], rows)


def bf16() -> None:
    runs = {precision: f"--precision {precision}" for precision in ("fp32", "bf16")}
    scores = {n: own(f) for n, f in train("bf16", "omniglot --data {data}/omniglot --iterations 1000", runs).items()}
    show([*scores, "difference"], [[*map(percent, scores.values()), percent(scores["bf16"] - scores["fp32"], "+")]])


def costs() -> None:
    """The birds and CIFAR stand in for ImageNet's images, which cost the same at the same size."""
    birds, cifar = (f"--data {options.data / name}" for name in ("cub20", "cifar100"))
    lines = [f"{name}-imagenet-paper-{shots}shot {birds}" for name in ("mini", "tiered") for shots in (1, 5)]
    for name, data in (("cifar-fs", cifar), ("mini-imagenet", birds)):
        for net, head in (("r2d2", "ridge"), ("resnet12", "svm")):
            lines += [f"{name}-paper-{net} {data} --method {method}" for method in (head, "classical-fc")]
    lines += [f"cifar-fs-paper-conv4 {cifar} --method maml", f"mini-imagenet-paper-reptile {birds}"]
    lines += [f"omniglot-paper --data {options.data / 'omniglot'}", f"meta-dataset-paper-all {cifar}"]
    for line in lines:
        print(line, fewstep("train", *line.split(), "--estimate"), end="", flush=True)


PARTS: dict[str, Callable[[], None]] = {
    part.__name__.replace("_", "-"): part for part in (omniglot, causes, best, meta_dataset, hybrid, bf16, costs)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS, metavar="|".join(PARTS))
    parser.add_argument("--data", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    torch.set_num_threads(options.jobs)
    keep_freed_memory()
    print(describe())
    for name in options.parts:
        PARTS[name]()
