"""Time `Trainer.step()` on the sinusoid MLP beside the same step at another commit, on one thread.

    python benchmarks/step_against_commit.py 640dcb8

Two versions cannot share a process, so each has its own, and they take turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from machine import describe

ROOT = Path(__file__).parent.parent
ROUNDS = 60
WORKER = """
import sys, time, torch, fewstep
torch.set_num_threads(1)
torch.manual_seed(0)
learner = fewstep.MAML(fewstep.models.MLP(1, 1), torch.nn.functional.mse_loss)
trainer = fewstep.Trainer(learner, fewstep.data.SinusoidTasks(), 4, clip=10.0, engine="compiled")
print([round(trainer.step(), 3) for _ in range(3)], flush=True)
for _ in sys.stdin:
    start = time.process_time()
    for _ in range(200):
        trainer.step()
    print((time.process_time() - start) / 200, flush=True)
"""


def start(source: Path) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": str(source)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", WORKER], env=environment, text=True, **pipes)


def seconds_per_step(worker: subprocess.Popen[str]) -> float:
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", sys.argv[1], "src"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        with start(Path(folder, "src")) as theirs, start(ROOT / "src") as ours:
            losses = theirs.stdout.readline(), ours.stdout.readline()
            if losses[0] != losses[1]:
                sys.exit(f"The two disagree: {losses}")
            rounds = [(seconds_per_step(theirs), seconds_per_step(ours)) for _ in range(ROUNDS)]
    before, now = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    low, middle, high = statistics.quantiles(ours / theirs for theirs, ours in rounds)
    print(f"{describe()}, one thread")
    print(f"{sys.argv[1]}: {before:.3f} ms. This checkout: {now:.3f} ms.")
    print(f"Ratio of times {middle:.2f}, quartiles {low:.2f}–{high:.2f} over {ROUNDS} rounds")


if __name__ == "__main__":
    main()
