"""How the time and the peak memory of the commands grow with a table. Run it on an idle machine.

python benchmarks/tables.py [reading] [training] [predicting]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

READ = "from fewstep.data.tables.table_set import *; import sys; TableSet(Path(sys.argv[1]), Roles('y', 'task'), 0, 2)"


def write(path: Path, tasks: int, size: int, numbers: int = 5, categories: int = 0, seed: int = 0) -> Path:
    """Each task has `size` rows, and its own line through the first number. Each category has 100 levels."""
    random, task = np.random.default_rng(seed), np.repeat(np.arange(tasks), size)
    x, (start, slope) = random.normal(size=(len(task), numbers)), random.normal(size=(2, tasks))[:, task]
    y = 50 + start + slope * x[:, 0] + np.sin(x).sum(1) + random.normal(0, 0.3, len(task))
    with path.open("w") as file:
        print("task", "y", *(f"x{place}" for place in range(numbers + categories)), sep=",", file=file)
        for name, values in zip(task, np.column_stack([y, x]).round(5).tolist(), strict=True):
            levels = (f"v{level}" for level in random.integers(100, size=categories))
            print(f"t{name}", *values, *levels, sep=",", file=file)
    return path


def measure(name: str, *arguments: object) -> None:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed.")
    times = f"{time.perf_counter() - started:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU seconds"
    print(f"{name}: {times}, {usage.ru_maxrss / 1024:.0f} MB", flush=True)


def train(name: str, data: Path, out: Path) -> None:
    measure(name, "-m", "fewstep", "train", "--data", data, "--task", "task", "--target", "y", "--out", out)


def reading(folder: Path) -> None:
    for size in (20, 2000):
        measure(f"read {1500 * size:,} cells", "-c", READ, write(folder / "numbers.csv", 50, size, 28))


def training(folder: Path) -> None:
    for tasks, size in ((100, 50), (1000, 50), (100, 500)):
        train(
            f"train on {tasks:,} tasks of {size} rows", write(folder / "t.csv", tasks, size), folder / f"{tasks}-{size}"
        )
    train("train with 3 categories", write(folder / "t.csv", 100, 50, 1, 3), folder / "levels")


def predicting(folder: Path) -> None:
    train("train on 100 tasks of 20 rows", write(folder / "t.csv", 100, 20), folder / "run")
    for tasks, size in ((1000, 10), (100, 100), (100, 1000)):
        name, model = f"{tasks:,} tasks with {size:,} known rows", folder / f"{tasks}-{size}.fewstep"
        known, asked = write(folder / "k.csv", tasks, size), write(folder / "a.csv", tasks, 100_000 // tasks, seed=1)
        measure(f"adapt to {name}", "-m", "fewstep", "adapt", folder / "run", known, "--out", model)
        measure(f"predict 100,000 rows of {name}", "-m", "fewstep", "predict", model, asked, "--interval", 0.9)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (reading, training, predicting)}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temporary:
            parts[part](Path(temporary))
