"""The CPU time and the peak memory of reading a table, and of training on many columns of categories.

python benchmarks/tables.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

READ = "from fewstep.data.tables.table_set import *; import sys; TableSet(Path(sys.argv[1]), Roles('y', 'task'), 0, 2)"


def write(path: Path, rows: int, numbers: int, categories: int) -> Path:
    """Fifty tasks. Each category has 100 levels."""
    random = np.random.default_rng(0)
    with path.open("w") as file:
        print("task", "y", *(f"x{place}" for place in range(numbers + categories)), sep=",", file=file)
        for row in range(rows):
            values = (f"{value:.5f}" for value in random.normal(size=1 + numbers))
            levels = (f"v{level}" for level in random.integers(100, size=categories))
            print(f"t{row % 50}", *values, *levels, sep=",", file=file)
    return path


def measure(name: str, *arguments: object) -> None:
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed.")
    print(f"{name}: {usage.ru_utime + usage.ru_stime:.1f} CPU seconds, {usage.ru_maxrss / 1024:.0f} MB", flush=True)


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    for rows in (1000, 100_000):
        measure(f"read {30 * rows:,} cells", "-c", READ, write(folder / "numbers.csv", rows, 28, 0))
    for categories in (3, 30):
        data = ["--data", write(folder / "levels.csv", 10_000, 1, categories), "--task", "task", "--target", "y"]
        budget = ["--iterations", 20, "--engine", "plain", "--out", folder / str(categories)]
        measure(f"train with {categories} categories", "-m", "fewstep", "train", *data, *budget)
