"""Time `--help` and a mistake in the arguments, and `compare` with its runs side by side and one by one.

python benchmarks/command_speed.py
"""

import functools
import subprocess
import sys
import tempfile

import timing
from machine import describe

ONE_BY_ONE = "import fewstep.experiments.compare as compare; compare.worker_count = lambda _: 1"


def fewstep(*arguments: str, before: str = "pass", status: int = 0) -> None:
    program = f"{before}; import sys; from fewstep.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=False)
    if done.returncode != status:
        sys.exit(done.stderr)


def compare(before: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        fewstep("compare", "sinusoid", "--methods", "maml", "gap", "--iterations", "20000", "--out", out, before=before)


if __name__ == "__main__":
    print(describe())
    works = {
        "python -c 'import torch'": lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True),
        "fewstep train --help": functools.partial(fewstep, "train", "--help"),
        "fewstep train --method gapp": functools.partial(fewstep, "train", "--method", "gapp", status=1),
    }
    timing.show(timing.take_turns(works, 5), next(iter(works)))
    together, alone = (timing.seconds(functools.partial(compare, before)) for before in ("pass", ONE_BY_ONE))
    print(f"Six runs: {alone:.0f} s one by one, and {together:.0f} s side by side, {alone / together:.2f}×")
