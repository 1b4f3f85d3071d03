"""Refusing a network that cannot fit in memory, before any is spent on it."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from fewstep.errors import FewstepError, has_flag, option
from fewstep.experiments.config import Config
from fewstep.inputs.kind import Layout

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ALLOCATION_FAILURES = ("DefaultCPUAllocator", "bad_alloc", "out of memory", "Cannot allocate memory")
_SIZES = ("width", "depth", "image_size", "batch_size", "shots", "queries", "test_queries", "rollouts", "max_support")


def check_memory(config: Config) -> None:
    if config.inputs.pretrained or (limit := memory_limit()) is None:
        return
    weights, activations = least_bytes(config)
    if weights + activations > limit:
        sizes = ["width", "depth", "image_size", "shots", "queries"] if activations > weights else ["width", "depth"]
        sizes = [name for name in sizes if name in config.in_effect()]
        raise FewstepError(
            f"Training this {config.inputs.backbone} needs at least {(weights + activations) / 1e9:,.1f} GB of memory, "
            f"and there is {limit / 1e9:,.1f} GB. Lower {' or '.join(map(option, sizes))}."
        )


def least_bytes(config: Config) -> tuple[int, int]:
    """Lower bounds on the main memory that training takes: for copies of the weights, and for one task's outputs."""
    inputs, on_cpu = config.inputs, config.training.device == "cpu"
    blueprint = dataclasses.replace(inputs.blueprint(Layout()), scaling=None)
    outputs: list[int] = []

    def note(layer: nn.Module, arguments: object, output: Tensor) -> None:
        outputs.append(output.nbytes)

    with torch.device("meta"):
        model = blueprint.build(None).eval()
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_hook(note)
        model(torch.empty(1, blueprint.channels, blueprint.image_size, blueprint.image_size))
    # The weights and Adam's two moments exist in the trainer, in a copy, in its encoding and in the last checkpoint.
    saved = 3 if config.optimizer.optimizer == "adam" and not inputs.reinforcement else 1
    weights = sum(weight.nbytes for weight in model.parameters()) * saved * (4 if on_cpu else 3)
    if not on_cpu or inputs.reinforcement or inputs.varying:
        return weights, 0
    examples = (inputs.episode_ways or 1) * (inputs.shots + inputs.queries)
    if config.method.family == "reptile":
        examples = min(examples, config.learner.inner_batch)
    return weights, examples * sum(outputs) // (2 if config.optimizer.precision == "bf16" else 1)


def memory_limit() -> int | None:
    """The least of the machine's memory, its container's and this process's. Unknown on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return min(limit for limit in limits if limit > 0)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch raises a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and any(words in str(error) for words in _ALLOCATION_FAILURES)


def out_of_memory_text() -> str:
    sizes = [option(name) for name in _SIZES if has_flag(name)]
    lower = f"lower whichever of these is large: {', '.join(sizes)}" if sizes else "use a machine with more"
    return f"There is not enough memory. Close other programs, or {lower}."
