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
from fewstep.engine.backends import Runnable
from fewstep.engine.batching import Plan, batched, plan
from fewstep.engine.cuda_graphs import Captured
from fewstep.engine.draws import Draws, has_separate_draws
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

# (the tasks' random streams, *the learner's tensors, *a chunk's) → [loss, *gradients]
Task = Callable[..., Sequence[Tensor]]


class Program:
    """A compiled meta-gradient for episodes of one shape."""

    def __init__(self, task: Task, plan: Plan, captured: bool) -> None:
        self.plan = plan
        self._task = task
        self._captured = Captured(lambda tensors, chunk: task([None], *tensors, *chunk)) if captured else None

    def results(
        self, tensors: Sequence[Tensor], episodes: Sequence[Episode], streams: Sequence[Stream | None]
    ) -> Iterator[Sequence[Tensor]]:
        """[loss, *gradients] summed over each chunk of the episodes, in their order."""

        def run(start: int) -> Sequence[Tensor]:
            chunk = slice(start, start + self.plan.width)
            given = _joined(episodes[chunk])
            return self._captured(tensors, given) if self._captured else self._task(streams[chunk], *tensors, *given)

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
    with assuming(learner.count_classes(episodes[0])):
        stepwise = _stepwise(learner, episodes[0], half)
        graphs = stepwise.graphs() if stepwise else [unrolled(learner, episodes[0], half)]
    captured = device.type == "cuda" and not any(draws(graph) or writes_inputs(graph) for graph in graphs)
    # Tasks that write to buffers go one by one and get no generated code, so their draws stay where they are.
    drawn = {graph: Draws(graph) for graph in graphs if has_separate_draws(graph) and not writes_inputs(graph)}
    plain = [drawn[graph].graph if graph in drawn else graph for graph in graphs]
    chosen, shared = plan(plain, len(episodes), device, direct, chunk_size), len(tensors_of(learner))
    if (runnables := backends.generated(plain, shared, chosen.width, summed=not stepwise)) is None:
        if direct:
            runnables, drawn = list(map(backends.direct, graphs)), {}
        else:
            runnables, chosen = _through_inductor(plain, shared, chosen, summed=not stepwise)
    tasks = {graph: _with_draws(run, drawn.get(graph)) for graph, run in zip(graphs, runnables, strict=True)}
    if stepwise is None:
        return Program(tasks[graphs[0]], chosen, captured)
    stepwise.prepare(tasks)
    return Program(functools.partial(_totals, stepwise, trainable(learner), chosen.width > 1), chosen, captured)


def _through_inductor(
    graphs: list[GraphModule], shared: int, chosen: Plan, summed: bool
) -> tuple[list[Runnable], Plan]:
    """Compile for several tasks at once if possible, and return the plan that holds."""
    backends.require_compiler()
    if chosen.width > 1:
        try:
            with quietly():
                graphs = [batched(graph, shared, chosen.width, summed) for graph in graphs]
        except Exception as error:  # such as an operator with no batching rule
            log.warning("Computing the tasks one by one, which is slower, because batching failed: %s.", cause(error))
            chosen = Plan()
    log.info("Compiling the meta-gradient. The first time takes about a minute, and the result is cached.")
    # The first stage of plain MAML only hands the weights on.
    idle = [all(node.op != "call_function" for node in graph.graph.nodes) for graph in graphs]
    return [(backends.direct if skip else backends.inductor)(g) for g, skip in zip(graphs, idle, strict=True)], chosen


def _with_draws(run: Runnable, separate: Draws | None) -> Task:
    if separate is None:  # a graph that draws for itself has one task
        return lambda streams, *tensors: run(streams[0], *tensors)
    return lambda streams, *tensors: run(None, *tensors, *separate.make(streams))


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
