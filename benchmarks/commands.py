"""The commands as a user runs them: five birds from end to end, and how time and memory grow with the input.

    python benchmarks/commands.py CUB20 PARKINSONS.csv

Each is a new process with an empty cache, and the backbone already downloaded. A large input's peer is its tenth.
"""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from machine import describe

BACKBONE = "facebook/dinov2-small"
COLUMNS = ["--task", "subject#", "--target", "total_UPDRS", "--ignore", "motor_UPDRS", "--iterations", 300]


def fewstep(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak megabytes. Its output is left in out.txt."""
    with Path("out.txt").open("w") as out, tempfile.TemporaryDirectory() as cache:
        command, started = [sys.executable, "-m", "fewstep", *map(str, arguments)], time.perf_counter()
        process = subprocess.Popen(
            command, stdout=out, stderr=subprocess.DEVNULL, env=os.environ | {"FEWSTEP_CACHE": cache}
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def copy(files: list[Path], folder: str) -> str:
    for number, file in enumerate(files):
        Path(folder, file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, Path(folder, file.parent.name, f"{number}.jpg"))
    return folder


def write(name: str, lines: list[str]) -> str:
    Path(name).write_text("\n".join(lines))
    return name


def grows(what: str, small: list[object], large: list[object]) -> None:
    (seconds, memory), (more_seconds, more_memory) = fewstep(*small), fewstep(*large)
    print(
        f"{what}: {seconds:.1f} → {more_seconds:.1f} s ({more_seconds / seconds:.1f}×),",
        f"{memory:.0f} → {more_memory:.0f} MB",
        flush=True,
    )


def main(birds: Path, table: Path) -> None:
    print(describe())
    random = np.random.default_rng(0)
    classes = [
        random.permutation(sorted(each.iterdir())).tolist()
        for each in random.choice(sorted(birds.iterdir()), 5, replace=False)
    ]
    support, queries = (
        copy([f for files in classes for f in files[part]], name)
        for name, part in (("25", slice(5)), ("rest", slice(5, None)))
    )
    adapting, predicting = fewstep("adapt", BACKBONE, support, "--out", "birds"), fewstep("predict", "birds", queries)
    right = [
        row["prediction"] == Path(row["input"]).parent.name
        for row in csv.DictReader(Path("out.txt").read_text().splitlines())
    ]
    print(
        f"birds: {sum(right)} of {len(right)} right. adapt {adapting[0]:.0f} s, predict {predicting[0]:.0f} s",
        flush=True,
    )

    small, files = ["--image-size", 42, "--overwrite", "--out", "small"], sorted(birds.glob("*/*"))
    grows(
        "adapt, 25 → 250 photos",
        *(["adapt", BACKBONE, copy([f for each in classes for f in each[:n]], f"s{n}"), *small] for n in (5, 50)),
    )
    grows("predict, 300 → 3,000 photos", *(["predict", "small", copy(files[:300] * n, f"q{n}")] for n in (1, 10)))
    header, *rows = table.read_text().splitlines()
    tenfold = write("ten.csv", [header, *(f"{copy}-{row}" for copy in range(10) for row in rows)])
    grows(
        f"train, {len(rows):,} → {10 * len(rows):,} rows",
        *(["train", "--data", data, *COLUMNS, "--out", out] for data, out in ((table, "run"), (tenfold, "run10"))),
    )
    fewstep("adapt", "run", write("one.csv", [header, *rows[:10]]), "--out", "patient")
    grows(
        "predict, 20,000 → 200,000 rows",
        *(["predict", "patient", write(f"{n}.csv", [header, *rows[:5000] * n])] for n in (4, 40)),
    )


if __name__ == "__main__":
    paths = [Path(each).absolute() for each in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(*paths)
