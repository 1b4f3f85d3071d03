"""What a configuration costs on this machine, measured on a learner that is then thrown away."""

import dataclasses
import itertools
import multiprocessing
import re
import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import torch

from fewstep.analysis.preconditioning import Cost
from fewstep.data.episode import Episode
from fewstep.engine.allocator import keep_freed_memory
from fewstep.engine.program import runs_directly
from fewstep.errors import FewstepError
from fewstep.experiments.assembly import build_trainer
from fewstep.experiments.config import Config
from fewstep.experiments.datasets import Data, Layout
from fewstep.experiments.methods import METHODS
from fewstep.training.evaluation import evaluate

_LEAST_SECONDS = 2.0
_LONG_SECONDS = 60.0  # beside such an iteration, tracing is little
_MOST_STEPS = 10  # of a test task that are timed
_STATUS = Path("/proc/self/status")


def estimated_seconds(data: Data, done: int = 0) -> float:
    """For the iterations after `done`, with their validations and the test, in one process."""
    config, method, share = data.config, METHODS[data.config.method], 1.0
    if config.backbone != "mlp" and config.device == "cpu" and method.family != "reptile":
        tasks = min(config.batch_size, torch.get_num_threads())  # each thread takes its own, so the rest is more of it
        config, share = dataclasses.replace(config, batch_size=tasks), tasks / config.batch_size
    steps = min(config.test_steps, _MOST_STEPS)
    cost = _cost(
        dataclasses.replace(config, test_steps=steps),
        data.layout,
        data.tasks("train"),
        data.tasks("val"),
        2 if config.backbone != "mlp" else 100,
    )
    left = max(config.iterations - done, 0)
    tested = -(-left // config.validate_every) * config.validation_episodes + config.test_episodes
    return left * cost.iteration_seconds / share + tested * cost.task_seconds * (
        config.test_steps / steps if steps and method.takes_steps else 1
    )


def costs_beside_maml(data: Data) -> dict[str, Cost]:
    """MAML, GAP and Approximate GAP under this configuration, each in a new process so that its memory is its own."""
    method = METHODS[data.config.method]
    if method.family != "maml":
        raise FewstepError(f"--cost compares MAML with GAP, and {data.config.method} is of another family.")
    plain = {"learned": "maml", "zero": "zero-maml", "prototypes": "proto-maml"}[method.head]
    names = [plain, *(name if plain == "maml" else f"{name}-{plain}" for name in ("gap", "approx-gap"))]
    training = list(itertools.islice(data.tasks("train"), data.config.batch_size))
    testing = list(itertools.islice(data.tasks("test"), min(100, data.config.test_episodes)))
    context, die_quietly = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_DFL)
    costs = {}
    with ProcessPoolExecutor(1, context, signal.signal, die_quietly, max_tasks_per_child=1) as pool:
        for name in names:
            config = data.config.updated({"method": name})
            try:
                costs[name] = pool.submit(_cost, config, data.layout, training, testing, 100).result()
            except BrokenExecutor:
                raise FewstepError(
                    f"The process that times {name} was killed, perhaps for lack of memory. Leave out --cost."
                ) from None
    return costs


def _cost(config: Config, layout: Layout, training: Iterable[Episode], testing: Iterable[Episode], tasks: int) -> Cost:
    keep_freed_memory()
    with torch.random.fork_rng(devices=[]):
        trainer = build_trainer(dataclasses.replace(config, lr=0.0, preconditioner_lr=0.0), training, layout)
        first = _seconds(trainer.step, least=0)  # compiles
        iteration = first if first > _LONG_SECONDS and runs_directly(trainer.learner) else _seconds(trainer.step)
        memory = _peak_bytes(torch.device(config.device))
        episodes = list(itertools.islice(testing, tasks))
        test = _seconds(lambda: evaluate(trainer.learner, episodes, steps=config.test_steps))
    return Cost(iteration, test / len(episodes), memory)


def _seconds(work: Callable[[], object], least: float | None = None) -> float:
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < (_LEAST_SECONDS if least is None else least):
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


def _peak_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    found = _STATUS.exists() and re.search(r"VmHWM:\s*(\d+) kB", _STATUS.read_text())
    return 1024 * int(found[1]) if found else None
