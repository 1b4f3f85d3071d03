"""Choose `Trainer`'s default clipping on the sinusoid's validation tasks, with every other argument at its default.

python benchmarks/clipping.py
"""

import itertools
import math
import statistics

import torch
import torch.nn.functional as F
from machine import describe

import fewstep
from fewstep.data import SinusoidTasks

ITERATIONS, SEEDS, TASKS = 5000, range(5), 200


def error(shots: int, clip: float | None, seed: int) -> float:
    torch.manual_seed(seed)
    learner = fewstep.MAML(fewstep.models.MLP(1, 1), F.mse_loss)
    try:
        fewstep.Trainer(learner, SinusoidTasks(shots=shots, seed=seed), clip=clip).fit(ITERATIONS)
    except fewstep.DivergenceError:
        return math.inf
    return fewstep.evaluate(learner, SinusoidTasks("val", shots=shots, queries=100), episodes=TASKS).mean


def main() -> None:
    torch.set_num_threads(1)
    print(f"{describe()}. MSE after {ITERATIONS} iterations, on {TASKS} tasks, over {len(SEEDS)} seeds")
    for shots, clip in itertools.product((5, 10), (None, 10.0, 1.0)):
        errors = [error(shots, clip, seed) for seed in SEEDS]
        spread = f"{min(errors):.3g} to {max(errors):.3g}"
        print(f"{shots} shots, clip={clip}: median {statistics.median(errors):.3g}, from {spread}", flush=True)


if __name__ == "__main__":
    main()
