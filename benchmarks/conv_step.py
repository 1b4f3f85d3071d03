"""Time one outer step of Conv-4 beside higher, and beside learn2learn, torchopt and JAX if they are installed.

    python benchmarks/conv_step.py [--parts speed memory start evaluation] [--sizes 28 84] [--width 64] [--device cuda]

The work is 4 tasks, 5 second-order steps, 5 + 75 images, transductive BatchNorm and Adam, on two threads. Every library
gets the same model, written with ordinary modules. Memory and starting are measured in fresh processes.
"""

import argparse
import copy
import importlib.util
import itertools
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import other_libraries
import timing
import torch
from machine import describe
from timing import Work
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.flop_counter import FlopCounterMode

import fewstep
from fewstep.engine.allocator import keep_freed_memory

TASKS, STEPS, RATE, WAYS, QUERIES = 4, 5, 0.01, 5, 75

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--parts", nargs="+", default=["speed", "memory", "start", "evaluation"])
parser.add_argument("--sizes", nargs="+", type=int, default=[28, 84])
parser.add_argument("--methods", nargs="+", default=["MAML", "GAP", "Approximate GAP", "MAML, bf16"])
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--device", type=torch.device, default="cpu")
parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
options = parser.parse_args()


def conv4(size: int) -> nn.Module:
    torch.manual_seed(0)
    model, width = nn.Sequential(), options.width
    for inputs in (1 if size == 28 else 3, width, width, width):
        model.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)])
    return model.extend([nn.Flatten(), nn.Linear(width * (size // 16) ** 2, WAYS)]).to(options.device)


def tasks(size: int, dtype: torch.dtype = torch.float32) -> Iterator[fewstep.Episode]:
    generator, labels = torch.Generator().manual_seed(1), torch.arange(WAYS + QUERIES) % WAYS
    while True:
        x = torch.rand(len(labels), 1 if size == 28 else 3, size, size, generator=generator).to(dtype)
        yield fewstep.Episode(x[:WAYS], labels[:WAYS], x[WAYS:], labels[WAYS:]).to(options.device)


def batch(size: int, dtype: torch.dtype = torch.float32) -> list[fewstep.Episode]:
    return list(itertools.islice(tasks(size, dtype), TASKS))


def learner(model: nn.Module, preconditioner: fewstep.Preconditioner | None = None, steps: int = STEPS) -> fewstep.MAML:
    return fewstep.MAML(model, steps=steps, lr=RATE, preconditioner=preconditioner, normalization="transductive")


def peer_step(peer: other_libraries.Peer, size: int, steps: int = STEPS) -> Work:
    model, episodes = conv4(size), batch(size)
    outer = torch.optim.Adam(model.parameters())
    return lambda: (outer.zero_grad(), peer(model, episodes, steps, RATE), outer.step())


def check_agreement(size: int) -> None:
    """In float64, where no ReLU or pool is decided by rounding."""
    model, episodes = conv4(size).double(), batch(size, torch.float64)[: TASKS if size == 28 else 1]
    stepped = copy.deepcopy(model)
    fewstep.Trainer(
        learner(stepped), episodes, len(episodes), optimizer="sgd", lr=1, clip=None, engine="compiled"
    ).step()
    ours = parameters_to_vector(model.parameters()) - parameters_to_vector(stepped.parameters())
    for name, peer in other_libraries.installed().items():
        model.zero_grad()
        peer(model, episodes, STEPS, RATE)
        theirs = parameters_to_vector(weight.grad for weight in model.parameters())
        distance = ((ours - theirs).norm() / theirs.norm()).item()
        print(f"relative distance from the meta-gradient of {name}: {distance:.0e}")
        if not distance < 1e-8:
            sys.exit("The meta-gradients disagree.")


def jax_steps(size: int) -> dict[str, Work]:
    import jax_maml

    expected, steps = fewstep.Trainer(learner(conv4(size)), batch(size), engine="plain").step(), {}
    for form in ("batched", "looped"):
        batches = jax_maml.stacked(tasks(size), TASKS, 1)
        steps[f"JAX, {form}"] = step = jax_maml.trainer(jax_maml.conv4(conv4(size)), batches, STEPS, RATE, form)
        torch.testing.assert_close(step(), expected, rtol=2e-3, atol=0)
    return steps


def speed() -> None:
    keep_freed_memory()  # for the other libraries too
    for size in options.sizes:
        works = {name: peer_step(peer, size) for name, peer in other_libraries.installed().items()}
        with FlopCounterMode(display=False) as counter:
            works["higher"]()
        print(f"\n{size} px, width {options.width}: higher does {counter.get_total_flops() / 1e9:.0f} GFLOP a step")
        check_agreement(size)
        if size == 28 and options.device.type == "cpu" and importlib.util.find_spec("jax"):
            works |= jax_steps(size)
        ours = {
            "MAML": (None, {}),
            "GAP": (fewstep.GAP(), {}),
            "Approximate GAP": (fewstep.ApproximateGAP(), {}),
            "MAML, bf16": (None, {"precision": "bf16"}),
        }
        for name in options.methods:
            preconditioner, settings = ours[name]
            works[name] = fewstep.Trainer(learner(conv4(size), preconditioner), batch(size), **settings).step
        times = timing.take_turns(works, 9 if size == 28 else 3)
        timing.show(times, "higher", counter.get_total_flops(), options.device)
        if {"GAP", "MAML"} <= works.keys():
            print(f"GAP's time over MAML's: {timing.ratio(times, 'GAP', 'MAML')}")


def evaluation() -> None:
    print("\nEvaluating 100 tasks at 28 px with 10 steps, tracing included")
    episodes = list(itertools.islice(tasks(28), 100))
    model = learner(conv4(28))
    works = {e: lambda e=e: fewstep.evaluate(model, episodes, steps=10, engine=e) for e in ("plain", "auto")}
    timing.show(timing.take_turns(works, 3), "plain")


def child(kind: str, count: int) -> None:
    """Do one piece of work, and print the peak memory in MB."""
    if kind == "higher":
        work = peer_step(other_libraries.with_higher, 28, count)
    elif kind == "evaluation":
        work = lambda: fewstep.evaluate(learner(conv4(28)), tasks(28), episodes=count)  # noqa: E731
    else:
        work = fewstep.Trainer(learner(conv4(28), fewstep.GAP() if kind == "GAP" else None, count), batch(28)).step
    for _ in range(1 if kind == "evaluation" else 3):
        work()
    on_card = options.device.type == "cuda"
    print(
        torch.cuda.max_memory_allocated() / 2**20
        if on_card
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    )


def in_new_process(kind: str, count: int, **environment: str) -> float:
    command = [sys.executable, __file__, "--child", kind, str(count), f"--device={options.device}"]
    command.append(f"--width={options.width}")
    return float(subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout)


def memory() -> None:
    print("\nPeak memory of the process at 28 px")
    for kind, few, many in (("higher", 5, 50), ("MAML", 5, 50), ("GAP", 5, 50), ("evaluation", 50, 500)):
        low, high, unit = in_new_process(kind, few), in_new_process(kind, many), "tasks" if few > 5 else "steps"
        print(f"{kind:12}{few} {unit}: {low:.0f} MB; {many} {unit}: {high:.0f} MB; {high / low:.2f}×", flush=True)


def start() -> None:
    print("\nFrom starting Python to the end of the third step of GAP at 28 px")
    with tempfile.TemporaryDirectory() as folder:
        for name, steps in (("nothing cached", 5), ("cached", 5), ("cached, 50 steps", 50)):
            caches = {"FEWSTEP_CACHE": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
            print(f"{name:18}{timing.seconds(lambda: in_new_process('GAP', steps, **caches)):.1f} s", flush=True)  # noqa: B023


if __name__ == "__main__":
    torch.set_num_threads(2)
    if options.child:
        child(options.child[0], int(options.child[1]))
    else:
        print(f"{describe(options.device)}, two threads")
        # A child's peak starts from its parent's, so memory comes first.
        for part in (memory, start, evaluation, speed):
            if part.__name__ in options.parts:
                part()
