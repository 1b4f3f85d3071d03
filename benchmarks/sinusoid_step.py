"""Time one outer step on the sinusoid MLP, beside MAML in `higher`, in one process on one thread.

    python benchmarks/sinusoid_step.py

The work is 4 tasks, 5 second-order steps, 10 + 10 points, and Adam. Each side draws its tasks inside the timing.
"""

import copy
import itertools
import statistics
import time
from collections.abc import Callable

import higher
import torch
import torch.nn.functional as F
from machine import describe
from torch import nn

import fewstep

TASKS, STEPS, RATE = 4, 5, 0.01
ROUNDS, SECONDS_PER_ROUND = 20, 0.25
Step = Callable[[], float]


def higher_step(model: nn.Module) -> Step:
    tasks = iter(fewstep.data.SinusoidTasks())
    outer, inner = torch.optim.Adam(model.parameters(), lr=1e-3), torch.optim.SGD(model.parameters(), lr=RATE)

    def step() -> float:
        outer.zero_grad()
        total = 0.0
        for support_x, support_y, query_x, query_y in itertools.islice(tasks, TASKS):
            with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (fast, optimizer):
                for _ in range(STEPS):
                    optimizer.step(F.mse_loss(fast(support_x), support_y))
                loss = F.mse_loss(fast(query_x), query_y) / TASKS
            loss.backward()
            total += loss.item()
        outer.step()
        return total

    return step


def fewstep_step(model: nn.Module, preconditioner: fewstep.Preconditioner | None, engine: str) -> Step:
    learner = fewstep.MAML(model, F.mse_loss, STEPS, RATE, preconditioner=preconditioner)
    return fewstep.Trainer(learner, fewstep.data.SinusoidTasks(), TASKS, engine=engine).step


def seconds_per_call(function: Callable[[], object]) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS_PER_ROUND:
        function()
        calls += 1
    return elapsed / calls


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = fewstep.models.MLP(1, 1)
    steps = {"higher, MAML": higher_step(copy.deepcopy(model))}
    methods = {"MAML": None, "GAP": fewstep.GAP(), "Approximate GAP": fewstep.ApproximateGAP()}
    for engine, (name, preconditioner) in itertools.product(("compiled", "plain"), methods.items()):
        steps[f"{engine}, {name}"] = fewstep_step(copy.deepcopy(model), preconditioner, engine)

    # The same losses over several updates show that the same meta-gradient is being timed.
    losses = {name: [step() for _ in range(5)] for name, step in steps.items()}
    for name in ("compiled, MAML", "plain, MAML"):
        torch.testing.assert_close(losses[name], losses["higher, MAML"], rtol=1e-4, atol=0)

    # Rounds take turns, and each is compared with its own round of the peer, so that drift in the machine cancels.
    rounds = [{name: seconds_per_call(step) for name, step in steps.items()} for _ in range(ROUNDS)]
    square = torch.randn(512, 512)
    print(f"{describe()}, one thread, {2 * 512**3 / seconds_per_call(lambda: square @ square) / 1e9:.0f} GFLOP/s")
    print(f"{'':28}{'ms':>8}{'speed-up':>10}  quartiles over {ROUNDS} rounds")
    for name in steps:
        low, middle, high = statistics.quantiles(times["higher, MAML"] / times[name] for times in rounds)
        milliseconds = 1e3 * statistics.median(times[name] for times in rounds)
        print(f"{name:28}{milliseconds:8.2f}{middle:9.1f}×  {low:.1f}–{high:.1f}")


if __name__ == "__main__":
    main()
