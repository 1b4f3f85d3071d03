"""Turning a traced meta-gradient into machine code, with PyTorch's Inductor."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Sequence

from fewstep.data.episode import Episode
from fewstep.engine.batching import Plan, plan
from fewstep.engine.program import Program, joined
from fewstep.engine.tracing import DATA_DEPENDENT, UntraceableError, batch_over_tasks, graph_inputs, trace_task
from fewstep.learners.base import Learner

log = logging.getLogger("fewstep")

_OPTIONS = {
    "cpp_wrapper": True,  # for a small model, calling each kernel from Python would cost more than the kernels
    "fallback_random": True,  # draw the same random numbers as the plain path
}


class CannotCompileError(Exception):
    """The message completes "… because"."""


def compile_program(learner: Learner, episodes: Sequence[Episode], chunk_size: int | None) -> Program:
    """Compile for the shape that `episodes` share, at a width that divides their number."""
    import torch._inductor  # slow to import, and of no use to a program that only adapts

    _require_compiler()
    traced = episodes if learner._tasks_interact else episodes[:1]
    with _quietly():
        try:
            graph = trace_task(learner, *traced)
        except Exception as error:  # a model can be untraceable in any way
            raise CannotCompileError(f"the model cannot be traced: {_cause(error)}") from error
        inputs = graph_inputs(learner, *traced)
        chosen = (
            Plan(whole=True) if learner._tasks_interact else plan(graph, len(episodes), inputs[0].device, chunk_size)
        )
        if chosen.width > 1:
            stacked = [*inputs[:-4], *joined(episodes[: chosen.width])]
            try:
                graph, inputs = batch_over_tasks(graph, stacked), stacked
            except Exception:  # an operator with no batching rule
                log.debug("Tasks cannot be batched, and are computed one by one.", exc_info=True)
                chosen = Plan()
        log.info("Compiling the meta-gradient. The first time takes a minute or two, and the result is cached.")
        threads = torch.get_num_threads() // chosen.workers
        try:
            with torch.no_grad():
                function = torch._inductor.compile(graph, [*inputs], options=_OPTIONS | {"cpp.threads": threads})
            return Program(function, chosen, threads)
        except Exception as error:
            raise CannotCompileError(f"compiling failed: {_cause(error)}") from error


def _require_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError) as error:
        raise CannotCompileError("no C++ compiler was found (install g++ or clang++, or set CXX)") from error


def _cause(error: Exception) -> str:
    if isinstance(error, UntraceableError):
        return str(error)
    if "DataDependent" in type(error).__name__ or "DynamicOutputShape" in type(error).__name__:
        return DATA_DEPENDENT
    return f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0][:200].rstrip('.')}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs its own tracebacks and advice while tracing. A failure is reported once, in our words."""
    loggers = [logging.getLogger(name) for name in ("torch._inductor", "torch._subclasses", "torch.fx")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.(_|jit|fx|utils)")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
