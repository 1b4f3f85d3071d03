"""What a configuration costs on this machine, measured on a learner that is then thrown away."""

import itertools
import math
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
from fewstep.errors import FewstepError, option
from fewstep.experiments.build import build_trainer
from fewstep.experiments.config import Config
from fewstep.experiments.data import Data
from fewstep.inputs.kind import Layout
from fewstep.training.evaluation import evaluate

_LEAST_SECONDS = 2.0
_LONG_SECONDS = 60.0  # beside such an iteration, tracing is little
_MOST_STEPS = 10  # of a test task that are timed
_STATUS = Path("/proc/self/status")


def estimated_seconds(data: Data, done: int = 0) -> float:
    """For the iterations after `done`, with their validations and the test, in one process."""
    config, training, test_steps = data.config, data.config.training, data.config.learner.test_steps
    tasks, steps, small = training.batch_size, min(test_steps, _MOST_STEPS), config.inputs.backbone == "mlp"
    if not small and training.device == "cpu" and config.method.family != "reptile":
        tasks = min(tasks, torch.get_num_threads())  # each thread takes its own, so the rest is more of the same
    timed = config.updated({"batch_size": tasks, "test_steps": steps})
    cost = _cost(timed, data.layout, data.tasks("train"), data.tasks("val"), 100 if small else 2)
    left = max(training.iterations - done, 0)
    tested = math.ceil(left / training.validate_every) * training.validation_episodes + training.test_episodes
    per_task = cost.task_seconds * (test_steps / steps if steps and config.method.takes_steps else 1)
    return left * cost.iteration_seconds * training.batch_size / tasks + tested * per_task


def costs_beside_maml(data: Data) -> dict[str, Cost]:
    """MAML, GAP and Approximate GAP under this configuration, each in a new process so that its memory is its own."""
    method = data.config.method
    if method.family != "maml":
        raise FewstepError(f"{option('cost')} compares MAML with GAP, and {method.name} is of another family.")
    plain = {"learned": "maml", "zero": "zero-maml", "prototypes": "proto-maml"}[method.head]
    names = [plain, *(name if plain == "maml" else f"{name}-{plain}" for name in ("gap", "approx-gap"))]
    training = list(itertools.islice(data.tasks("train"), data.config.training.batch_size))
    testing = list(itertools.islice(data.tasks("test"), min(100, data.config.training.test_episodes)))
    context, die_quietly = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_DFL)
    costs = {}
    with ProcessPoolExecutor(1, context, signal.signal, die_quietly, max_tasks_per_child=1) as pool:
        for name in names:
            config = data.config.updated({"method": name})
            try:
                costs[name] = pool.submit(_cost, config, data.layout, training, testing, 100).result()
            except BrokenExecutor:
                raise FewstepError(
                    f"The process that times {name} was killed, perhaps for lack of memory. Leave out {option('cost')}."
                ) from None
    return costs


def _cost(config: Config, layout: Layout, training: Iterable[Episode], testing: Iterable[Episode], tasks: int) -> Cost:
    keep_freed_memory()
    with torch.random.fork_rng(devices=[]):
        trainer = build_trainer(config.updated({"lr": 0.0, "preconditioner_lr": 0.0}), training, layout)
        first = _seconds(trainer.step, least=0)  # compiles
        iteration = first if first > _LONG_SECONDS and runs_directly(trainer.learner) else _seconds(trainer.step)
        memory = _peak_bytes(torch.device(config.training.device))
        episodes = list(itertools.islice(testing, tasks))
        test = _seconds(lambda: evaluate(trainer.learner, episodes, steps=config.learner.test_steps))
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
