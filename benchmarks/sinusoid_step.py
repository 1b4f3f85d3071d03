"""Time one outer step on the sinusoid MLP, beside MAML in JAX and in `higher`, in one process.

    python benchmarks/sinusoid_step.py

The work is 4 tasks, 5 second-order steps, 10 + 10 points, and Adam. Every library may use every core, and every step
returns its loss. JAX gets its tasks ready-made, and the others draw theirs inside the timing.
"""

import copy
import itertools

import jax_maml
import other_libraries
import timing
import torch
import torch.nn.functional as F
from machine import describe
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fewstep

TASKS, STEPS, RATE = 4, 5, 0.01
RULES = {"MAML": None, "GAP": fewstep.GAP(), "Approximate GAP": fewstep.ApproximateGAP(), "MT-Net": fewstep.MTNet()}


def higher_step(model: nn.Module) -> timing.Work:
    tasks, outer = iter(fewstep.data.SinusoidTasks()), torch.optim.Adam(model.parameters(), lr=1e-3)

    def step() -> float:
        outer.zero_grad()
        loss = other_libraries.with_higher(model, list(itertools.islice(tasks, TASKS)), STEPS, RATE, F.mse_loss)
        outer.step()
        return loss

    return step


def fewstep_step(model: nn.Module, rule: fewstep.InnerRule | None, engine: str, clip: float | None) -> timing.Work:
    learner = fewstep.MAML(copy.deepcopy(model), F.mse_loss, STEPS, RATE, rule=rule)
    return fewstep.Trainer(learner, fewstep.data.SinusoidTasks(), TASKS, engine=engine, clip=clip).step


def main() -> None:
    torch.manual_seed(0)
    model, forms = fewstep.models.MLP(1, 1), [f"JAX, {form}" for form in jax_maml.FORMS]
    steps = {"higher": higher_step(copy.deepcopy(model))}
    for name, form in zip(forms, jax_maml.FORMS, strict=True):
        batches = jax_maml.stacked(fewstep.data.SinusoidTasks(), TASKS, 500)
        steps[name] = jax_maml.trainer(jax_maml.mlp(model), batches, STEPS, RATE, form)

    # The same losses over several updates show that the same meta-gradient is being timed.
    ours = fewstep_step(model, None, "compiled", clip=None)
    expected = [ours() for _ in range(5)]
    for step in steps.values():
        torch.testing.assert_close([step() for _ in range(5)], expected, rtol=1e-4, atol=0)

    steps |= {name: fewstep_step(model, rule, "compiled", clip=10) for name, rule in RULES.items()}
    steps["MAML, plain path"] = fewstep_step(model, None, "plain", clip=10)
    with FlopCounterMode(display=False) as counter:
        steps["higher"]()
    times = timing.take_turns(steps, rounds=15, least=0.2)
    print(f"{describe()}, JAX {jax_maml.jax.__version__}")
    timing.show(times, timing.fastest(times, forms), counter.get_total_flops())
    print(f"MAML's speed-up over higher: {timing.ratio(times, 'higher', 'MAML')}")


if __name__ == "__main__":
    main()
