"""The meta-gradient one inner step at a time, so that neither compiling nor activations grow with the steps.

A step is traced once together with its adjoint, which is a Hessian-vector product, and the graph is cut between them.
Walking forward keeps each step's weights, random state and decompositions. Walking back recomputes the activations
from those, except for the last few steps, whose activations were kept.
"""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_flatten, tree_unflatten

from fewstep.data.episode import Episode
from fewstep.engine.eager import trainable
from fewstep.engine.errors import CannotCompileError
from fewstep.engine.graphs import inputs_of, outputs_of, part, size_of
from fewstep.engine.native import spectral
from fewstep.engine.tracing import AnyStep, trace
from fewstep.learners.functional import tensors_of
from fewstep.learners.maml import MAML, TaskState
from fewstep.randomness import Stream

KEPT_STEPS = 5
KEPT_BYTES = 2**28  # of activations, for one task

_DECOMPOSITIONS = (torch.ops.aten._linalg_eigh.default, torch.ops.aten._linalg_svd.default, spectral.spectrum)  # noqa: SLF001


@dataclass(frozen=True)
class _Stage:
    """A map from state to state. Each graph first takes the learner's tensors and the episode's."""

    forward: GraphModule  # state → the new state, decompositions, activations
    replay: GraphModule | None  # state, decompositions → activations
    backward: GraphModule  # activations, the new state's cotangents → gradients
    decompositions: int
    reached: list[int]  # which of the state's entries and the trainable parameters the gradients are for
    size: int  # of the activations


class Stepwise:
    """Computes [loss, *gradients] from random streams, the learner's tensors and the episodes', after `prepare`."""

    def __init__(self, learner: MAML, episode: Episode, half: bool) -> None:
        self._learner, self._half = learner, half
        self._weights = trainable(learner)
        tensors = tensors_of(learner.model)
        self._constant = {name for name, tensor in tensors.items() if not tensor.requires_grad}
        self._constant -= set(learner.adapted_names)
        # Frozen weights stay out of the state, or a batch would hold a copy of them for each task and step.
        self._frozen = [n for n, tensor in tensors.items() if n in self._constant and isinstance(tensor, nn.Parameter)]
        start = trace(learner, self._in_training(self._start), (episode, []), half)
        values = (node.meta["val"] for node in outputs_of(start.graph))
        example = start.result(torch.empty(v.shape, dtype=v.dtype, device=v.device) for v in values)
        self._names, (rule_leaves, self._rule_layout) = list(example.tensors), tree_flatten(example.rule_state)
        self._rule_holes = [leaf is None for leaf in rule_leaves]
        state = self._flatten(example)
        constant = {index for index, name in enumerate(self._names) if name in self._constant}
        self._entries = len(state)
        self._differentiable = [i for i, entry in enumerate(state) if entry.is_floating_point() and i not in constant]
        self._stages = [self._stage(self._start, episode, [], state)]
        try:
            self._stages += [self._step(AnyStep(), episode, state)] * learner.steps
        except CannotCompileError:
            self._stages += [self._step(step, episode, state) for step in range(learner.steps)]
        ending = trace(learner, self._in_training(self._finish), (episode, state), half)
        self._end, self._end_reached = ending.graph, _present(ending.holes[1:])
        self._kept = min(KEPT_STEPS, KEPT_BYTES // max(1, *(stage.size for stage in self._stages)))
        self._run: Mapping[GraphModule, Callable[..., Sequence[Tensor]]] = {}

    def graphs(self) -> list[GraphModule]:
        replayed = [
            stage.replay for index, stage in enumerate(self._stages) if stage.replay and self._recomputes(index)
        ]
        both = (graph for stage in self._stages for graph in (stage.forward, stage.backward))
        return list(dict.fromkeys([*both, *replayed, self._end]))

    def prepare(self, runners: Mapping[GraphModule, Callable[..., Sequence[Tensor]]]) -> None:
        """Take a function for each of `graphs()`, of the tasks' random streams and the graph's inputs."""
        self._run = runners

    def __call__(self, streams: Sequence[Stream | None], *given: Tensor) -> list[Tensor | None]:
        state: Sequence[Tensor] = ()
        tape: list[tuple[list[Stream | None], Sequence[Tensor]]] = []
        for index, stage in enumerate(self._stages):
            rewound, cut = list(map(copy.copy, streams)), self._entries + stage.decompositions
            results = self._run[stage.forward](streams, *given, *state)
            tape.append(
                (rewound, [*state, *results[self._entries : cut]] if self._recomputes(index) else results[cut:])
            )
            state = results[: self._entries]
        del results
        loss, *gradients = self._run[self._end](streams, *given, *state)
        sums: list[Tensor | None] = [None] * len(self._weights)
        cotangents = self._collect(self._end_reached, gradients, sums, state)
        for index, stage in reversed(list(enumerate(self._stages))):
            rewound, saved = tape.pop()
            if self._recomputes(index):
                saved = self._run[stage.replay or stage.forward](rewound, *given, *saved)
                saved = saved if stage.replay else saved[self._entries :]
            gradients = list(self._run[stage.backward]([None] * len(streams), *given, *saved, *cotangents))
            cotangents = self._collect(stage.reached, gradients, sums, state if index else ())
        return [loss, *sums]

    def _recomputes(self, index: int) -> bool:
        """Whether this stage's activations are computed again in the backward pass, to save memory."""
        return self._stages[index].size > 0 and index < len(self._stages) - self._kept

    def _collect(
        self, reached: list[int], gradients: list[Tensor], sums: list[Tensor | None], state: Sequence[Tensor]
    ) -> list[Tensor]:
        """Add the parameters' gradients to `sums`, and return the state's."""
        found = dict(zip(reached, gradients, strict=True))
        for index, total in enumerate(sums):
            if (gradient := found.get(index)) is not None:
                sums[index] = gradient if total is None else total + gradient
        places = enumerate(self._differentiable if state else (), len(sums))
        return [found[place] if place in found else torch.zeros_like(state[entry]) for place, entry in places]

    def _flatten(self, state: TaskState) -> list[Tensor]:
        leaves = self._rule_layout.flatten_up_to(state.rule_state)
        return [*(state.tensors[name] for name in self._names), *(leaf for leaf in leaves if leaf is not None)]

    def _unflatten(self, entries: list[Tensor]) -> TaskState:
        remaining, own = iter(entries), tensors_of(self._learner.model)
        tensors = {name: next(remaining) for name in self._names} | {name: own[name] for name in self._frozen}
        leaves = [None if hole else next(remaining) for hole in self._rule_holes]
        return TaskState(tensors, tree_unflatten(leaves, self._rule_layout))

    def _in_training(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function to run in the learner's training mode, with the state's entries as autograd's leaves."""

        def wrapped(episode: Episode, state: list[Tensor], *rest: Any) -> Any:
            with torch.enable_grad(), self._learner.training_mode():
                state = [v.detach().requires_grad_() if i in self._differentiable else v for i, v in enumerate(state)]
                return function(episode, state, *rest)

        return wrapped

    def _gradients(
        self, outputs: list[Tensor], cotangents: Sequence[Tensor], state: list[Tensor]
    ) -> list[Tensor | None]:
        """Return the gradients of the trainable parameters, and then those of the state's differentiable entries."""
        leaves = [*trainable(self._learner), *(state[entry] for entry in self._differentiable if state)]
        pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(leaves)
        found = torch.autograd.grad([y for y, _ in pairs], leaves, [c for _, c in pairs], allow_unused=True)
        return [None if gradient is None else gradient.contiguous() for gradient in found]

    def _start(self, episode: Episode, state: list[Tensor]) -> TaskState:
        tensors, rule_state = self._learner.start_episode(episode)
        return TaskState({name: tensor for name, tensor in tensors.items() if name not in self._frozen}, rule_state)

    def _step(self, step: Any, episode: Episode, state: list[Tensor]) -> _Stage:
        return self._stage(lambda e, s: self._learner.step_episode(e, self._unflatten(s), step), episode, state, state)

    def _finish(self, episode: Episode, state: list[Tensor]) -> list[Tensor | None]:
        loss = self._learner.finish_episode(episode, self._unflatten(state))
        return [loss, *self._gradients([loss], [torch.ones_like(loss)], state)]

    def _stage(
        self,
        function: Callable[[Episode, list[Tensor]], TaskState],
        episode: Episode,
        before: list[Tensor],
        after: list[Tensor],
    ) -> _Stage:
        """Trace a function together with its backward pass, and cut the graph between the two."""

        def joint(episode: Episode, state: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
            new = [entry.contiguous() for entry in self._flatten(function(episode, state))]
            return [*new, *self._gradients([new[entry] for entry in self._differentiable], cotangents, state)]

        cotangents = [after[entry] for entry in self._differentiable]
        traced = trace(self._learner, self._in_training(joint), (episode, before, cotangents), self._half)
        graph, inputs, outputs = traced.graph, inputs_of(traced.graph), outputs_of(traced.graph)
        last = len(inputs) - len(cotangents)
        given, state, seeds = inputs[: last - len(before)], inputs[last - len(before) : last], inputs[last:]
        new, gradients = outputs[: len(after)], outputs[len(after) :]

        nodes = [node for node in graph.graph.nodes if node.op not in ("placeholder", "output")]
        cut = next((index for index, node in enumerate(nodes) if set(node.all_input_nodes) & set(seeds)), len(nodes))
        early, late = nodes[:cut], nodes[cut:]
        needed = {source for node in late for source in node.all_input_nodes} | set(gradients)
        saved = [node for node in (*state, *early) if node in needed]
        solved = [node for node in early if node.target is operator.getitem and _is_decomposition(node.args[0])]
        return _Stage(
            part(graph, [*given, *state], [*new, *solved, *saved], early),
            part(graph, [*given, *state, *solved], saved, early) if solved else None,
            part(graph, [*given, *saved, *seeds], gradients, late),
            len(solved),
            _present(traced.holes[len(after) :]),
            size_of(saved),
        )


def _is_decomposition(node: Any) -> bool:
    return isinstance(node, Node) and node.target in _DECOMPOSITIONS


def _present(holes: Sequence[bool]) -> list[int]:
    return [index for index, hole in enumerate(holes) if not hole]
