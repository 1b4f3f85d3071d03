"""Compiling a learner's meta-gradient for one shape of episode, and running it over a batch."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fewstep.data.episode import Episode, tensors_in
from fewstep.data.labels import assuming
from fewstep.engine import backends
from fewstep.engine.batching import Plan, batched, plan
from fewstep.engine.cuda_graphs import Captured
from fewstep.engine.eager import task_gradient, trainable
from fewstep.engine.graphs import draws, writes_inputs
from fewstep.engine.stepwise import Stepwise
from fewstep.engine.tracing import cause, quietly, trace
from fewstep.learners.base import Learner
from fewstep.learners.functional import tensors_of
from fewstep.learners.maml import MAML
from fewstep.randomness import Stream

log = logging.getLogger("fewstep")

UNROLLED_STEPS = 5  # up to here a small model is compiled whole, which saves the calls between its steps

Task = Callable[..., Sequence[Tensor]]  # (random stream, *the learner's tensors, *a chunk's) → [loss, *gradients]


class Program:
    """A compiled meta-gradient for episodes of one shape."""

    def __init__(self, task: Task, plan: Plan, captured: bool) -> None:
        self.plan = plan
        self._task = task
        self._captured = Captured(lambda tensors, chunk: task(None, *tensors, *chunk)) if captured else None

    def results(
        self, tensors: Sequence[Tensor], episodes: Sequence[Episode], streams: Sequence[Stream | None]
    ) -> Iterator[Sequence[Tensor]]:
        """[loss, *gradients] summed over each chunk of the episodes, in their order."""

        def run(start: int) -> Sequence[Tensor]:
            chunk = _joined(episodes[start : start + self.plan.width])
            return self._captured(tensors, chunk) if self._captured else self._task(streams[start], *tensors, *chunk)

        return backends.on_threads(run, range(0, len(episodes), self.plan.width), self.plan.workers)


def _joined(episodes: Sequence[Episode]) -> list[Tensor]:
    """Return one episode's tensors as they are, or those of several episodes stacked."""
    if len(episodes) == 1:
        return [tensor.contiguous() for tensor in tensors_in(episodes[0])]
    return [torch.stack(parts).contiguous() for parts in zip(*map(tensors_in, episodes), strict=True)]


def has_convolutions(learner: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in learner.modules())


def runs_directly(learner: nn.Module) -> bool:
    """Whether graphs run without Inductor. A conv net on a CPU spends its time in a few large kernels anyway."""
    return has_convolutions(learner) and next(learner.parameters()).is_cpu


def compile_program(learner: Learner, episodes: Sequence[Episode], half: bool, chunk_size: int | None) -> Program:
    """Compile for the shape that `episodes` share, at a width that divides their number."""
    direct, device = runs_directly(learner), episodes[0].support_y.device
    if not direct:
        backends.require_compiler()
    with assuming(learner.count_classes(episodes[0])):
        stepwise = _stepwise(learner, episodes[0], half)
        graphs = stepwise.graphs() if stepwise else [unrolled(learner, episodes[0], half)]
    chosen, ready = plan(graphs, len(episodes), device, direct, chunk_size), {graph: graph for graph in graphs}
    repeatable = not any(draws(graph) or writes_inputs(graph) for graph in graphs)
    if chosen.width > 1:
        try:
            with quietly():
                ready = {g: batched(g, len(tensors_of(learner)), chosen.width, summed=not stepwise) for g in graphs}
        except Exception as error:  # such as an operator with no batching rule
            log.warning("Computing the tasks one by one, which is slower, because batching failed: %s.", cause(error))
            chosen = Plan()
    if not direct:
        log.info("Compiling the meta-gradient. The first time takes about a minute, and the result is cached.")

    def make(graph: GraphModule) -> backends.Runnable:
        # The first stage of plain MAML only hands the weights on.
        idle = all(node.op != "call_function" for node in ready[graph].graph.nodes)
        return (backends.direct if direct or idle else backends.inductor)(ready[graph])

    if stepwise is None:
        return Program(make(graphs[0]), chosen, captured=device.type == "cuda" and repeatable)
    stepwise.prepare(make)
    task: Task = functools.partial(_totals, stepwise, trainable(learner), chosen.width > 1)
    return Program(task, chosen, captured=device.type == "cuda" and repeatable)


def unrolled(learner: Learner, episode: Episode, half: bool = False) -> GraphModule:
    """Trace a task's whole meta-gradient, with all its inner steps, as one graph."""
    return trace(learner, functools.partial(task_gradient, learner), (episode,), half).graph


def _stepwise(learner: Learner, episode: Episode, half: bool) -> Stepwise | None:
    if not isinstance(learner, MAML) or type(learner).meta_loss is not MAML.meta_loss:
        return None
    if learner.steps <= UNROLLED_STEPS and not has_convolutions(learner):
        return None
    stepwise = Stepwise(learner, episode, half)
    # A step that writes to a buffer cannot be computed a second time.
    return None if any(map(writes_inputs, stepwise.graphs())) else stepwise


def _totals(
    stepwise: Callable[..., list[Tensor | None]], weights: Sequence[Tensor], stacked: bool, *arguments: object
) -> list[Tensor]:
    results = zip(stepwise(*arguments), (weights[0], *weights), strict=True)
    return [torch.zeros_like(like) if value is None else value.sum(0) if stacked else value for value, like in results]
