"""Time GAP's `Trainer.step()` on Conv-4 at 84 px beside the same step at another commit.

    python benchmarks/step_against_commit.py 640dcb8 [WIDTH...]

The work is 4 tasks, 5 second-order steps and 5 + 75 images. Two versions cannot share a process, so each has its own,
and they take turns.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import timing
import torch
from machine import describe

ROOT = Path(__file__).parent.parent
WORKER = """
import sys, torch, fewstep
from fewstep.engine.allocator import keep_freed_memory
keep_freed_memory()
torch.manual_seed(0)
model = fewstep.models.Conv4(3, 5, image_size=84, width=int(sys.argv[1]))
learner = fewstep.MAML(model, preconditioner=fewstep.GAP(), normalization="transductive")
y = torch.arange(80) % 5
tasks = [fewstep.Episode(x[:5], y[:5], x[5:], y[5:]) for x in torch.rand(4, 80, 3, 84, 84)]
trainer = fewstep.Trainer(learner, tasks, 4, clip=10.0, engine="compiled")
for _ in sys.stdin:
    print(trainer.step(), flush=True)
"""


def start(source: Path, width: int) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": str(source)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", WORKER, str(width)], env=environment, text=True, **pipes)


def step(worker: subprocess.Popen[str]) -> float:
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def multiplications(width: int) -> int:
    """What the convolutions need by their definition: three passes over the queries, and nine over each support set."""
    first, rest = 27 * width * 84**2, 9 * width**2 * (42**2 + 21**2 + 10**2)
    return 4 * (75 * (2 * first + 3 * rest) + 5 * 5 * (4 * first + 9 * rest))


def main(commit: str, widths: list[int]) -> None:
    print(describe())
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for width in widths:
            with start(Path(folder, "src"), width) as theirs, start(ROOT / "src", width) as ours:
                torch.testing.assert_close(step(ours), step(theirs), rtol=5e-3, atol=0)
                times = timing.take_turns({commit: lambda: step(theirs), "this checkout": lambda: step(ours)}, 7, 0.5)
            print(f"\nWidth {width}")
            timing.show(times, commit, 2 * multiplications(width))


if __name__ == "__main__":
    main(sys.argv[1], [int(each) for each in sys.argv[2:]] or [32, 128])
