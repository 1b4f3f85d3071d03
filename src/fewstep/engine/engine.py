"""Computing a batch's meta-gradient, on the compiled path where possible and by ordinary autograd otherwise."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fewstep import randomness
from fewstep.data.episode import Episode, shapes_of
from fewstep.engine.eager import has_hooks, task_gradient
from fewstep.engine.errors import CannotCompileError
from fewstep.engine.guard import Guard
from fewstep.engine.mapper import Mapper
from fewstep.engine.native.library import available
from fewstep.engine.precision import Precision, warn_if_slower
from fewstep.engine.program import Program, compile_program, has_convolutions, runs_directly
from fewstep.engine.tracing import modes
from fewstep.errors import FewstepError, check_choice, check_count
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.randomness import Stream

log = logging.getLogger("fewstep")

EngineChoice = Literal["auto", "compiled", "plain"]

MAX_SHAPES = 3  # each costs a compilation, so later shapes of episode are not traced


class Engine:
    """Sums meta-losses and meta-gradients over a batch of tasks.

    The first `MAX_SHAPES` shapes of episode are compiled, and others go through ordinary autograd. So does a step
    after a Python value that the trace read has changed, until the new value has held for 4 steps. Later changes wait
    16 steps, then 64, and so on.

    Attributes:
        path: "compiled" or "plain". With "auto" it is None until the first batch has decided it.
        half: whether layers multiply in bfloat16.
        changes: counts the steps at which the learner's layers or settings may have changed.
    """

    def __init__(
        self,
        learner: Learner,
        choice: EngineChoice = "auto",
        chunk_size: int | None = None,
        precision: Precision = "fp32",
    ) -> None:
        check_choice("engine", choice, get_args(EngineChoice))
        check_choice("precision", precision, get_args(Precision))
        if chunk_size is not None:
            check_count("chunk_size", chunk_size)
        weight = next(learner.parameters())
        if precision == "bf16" and weight.dtype != torch.float32:
            raise FewstepError(f"The precision bf16 is for a float32 model, not {weight.dtype}. Call model.float().")
        self.path: str | None = None if choice == "auto" else choice
        self._learner = learner
        self._must_compile = choice == "compiled"
        self._chunk_size = chunk_size
        self.half = precision == "bf16"
        self._resumed = False
        self.changes = 0
        self._shapes: list[str] = []  # those that are compiled, in order of arrival
        self._guard = Guard[Program | None](learner)
        self._has_hooks = False
        self._has_compiled = False
        self._obstacle: CannotCompileError | None = None  # why the first batch was not compiled
        self._mapper = Mapper(learner, self.half, chunk_size)
        self._has_warned = False
        if self.half and weight.is_cpu:
            convolutional = has_convolutions(learner)
            warn_if_slower(convolutional, native=convolutional and choice != "plain" and available())

    def results(self, episodes: Sequence[Episode], batch: Batch) -> Iterator[Sequence[Tensor]]:
        """Yield [loss, *gradients] for one chunk of the episodes after another, each summed over its chunk."""
        if self.path == "plain" or not self._guard.check():
            self._on_change()
        return self._results(episodes, batch)

    def state_dict(self) -> dict[str, Any]:
        return {"path": self.path, "shapes": self._shapes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume on the path that the run took, since the two paths round differently."""
        if state["path"] is not None:
            if self.path not in (None, state["path"]):
                raise FewstepError(f"This run took the {state['path']} path and keeps to it. Choose the engine 'auto'.")
            self.path, self._shapes, self._resumed = state["path"], list(state["shapes"]), True

    def _on_change(self) -> None:
        self.changes += 1
        self._learner.check_model()
        self._has_hooks = self.path != "plain" and not self._must_compile and has_hooks(self._learner)
        if self.path is None and not self._learner.compiles_by_default:
            self.path = None if runs_directly(self._learner) and not self._has_hooks else "plain"

    def _results(self, episodes: Sequence[Episode], batch: Batch) -> Iterator[Sequence[Tensor]]:
        self._obstacle = None
        if self._has_hooks:
            self._handle_failure(CannotCompileError("the model has hooks, which expect to see each pass"), None)
        if self._learner.tasks_interact:
            yield self._interacting(episodes, batch)
        else:
            groups = defaultdict(list)
            for index, episode in enumerate(episodes):
                groups[self._shape(episode)].append(index)
            for shape, members in groups.items():
                group, streams = [episodes[i] for i in members], [batch.streams[i] for i in members]
                yield from self._of_one_shape(shape, group, streams, alone=len(groups) == 1)
        # The warning comes last: a mistake in the model or the data also stops a trace, and has raised by now.
        if self._obstacle is not None:
            self.path = "plain"
            log.warning("Taking the plain path, which is slower, because %s.", self._obstacle)

    def _is_eager(self) -> bool:
        return self.path == "plain" or self._has_hooks or self._obstacle is not None

    def _of_one_shape(
        self, shape: Hashable, episodes: list[Episode], streams: list[Stream], alone: bool
    ) -> Iterator[Sequence[Tensor]]:
        tensors, done = self._guard.tensors, 0
        # Groups of a mixed batch vary in number, so they go task by task and share one program per shape.
        while program := self._program(shape, episodes if alone else episodes[:1]):
            try:
                for result in program.results(tensors, episodes[done:], streams[done:]):
                    done += program.plan.width
                    yield result
                return
            except torch.OutOfMemoryError:
                if program.plan.width == 1:
                    raise FewstepError(
                        "One task does not fit in the device's memory. Use fewer queries, smaller images or bf16."
                    ) from None
            # A width that divides this one also divides the number of tasks that are left.
            self._chunk_size = max(n for n in range(1, program.plan.width) if program.plan.width % n == 0)
            log.warning("The device ran out of memory. Going on with %d task(s) at once.", self._chunk_size)
            del program
            self._guard = Guard(self._learner)
            self._guard.check()
        for episode, stream in zip(episodes[done:], streams[done:], strict=True):
            yield self._eager([episode], Batch(1, [stream]))

    def _interacting(self, episodes: Sequence[Episode], batch: Batch) -> Sequence[Tensor]:
        if self._is_eager():
            return self._eager(episodes, batch)

        def mapper(function: Any, rows: Any, streams: Sequence[Stream]) -> list[Any]:
            if (results := self._mapper(function, rows, streams)) is not None:
                self.path, self._has_compiled = "compiled", True
                return results
            if self._mapper.failure is not None:
                self._handle_failure(self._mapper.failure, episodes[0])
            with modes(self.half, fast_layers=False):
                return batch.each(function, rows)

        self._mapper.new_step = True
        return task_gradient(self._learner, *episodes, batch=dataclasses.replace(batch, mapper=mapper))

    def _eager(self, episodes: Sequence[Episode], batch: Batch) -> Sequence[Tensor]:
        """Use ordinary autograd. On the compiled path, a conv net still uses the native kernels."""
        with modes(self.half, fast_layers=self.path == "compiled" and runs_directly(self._learner), fusing=False):
            return task_gradient(self._learner, *episodes, batch=batch)

    def _shape(self, episode: Episode) -> Hashable:
        shape, classes = tuple(map(shapes_of, episode)), self._learner.count_classes(episode)
        return shape if classes is None else (*shape, classes)

    def _program(self, shape: Hashable, episodes: Sequence[Episode]) -> Program | None:
        if self._is_eager():
            return None
        if (key := (shape, len(episodes))) in self._guard.traced:
            return self._guard.traced[key]
        if (name := repr(key)) not in self._shapes and len(self._shapes) >= MAX_SHAPES:
            self._warn_once(
                f"Episodes come in many sizes (padding sequences to one length avoids that). "
                f"The first {MAX_SHAPES} are compiled"
            )
            return None
        if not self._guard.is_settled():
            self._warn_once(
                "A Python value that the step reads has changed. Steps are compiled while such values stay the same"
            )
            return None
        try:
            with self._guard.tracing():
                program = compile_program(self._learner, episodes, self.half, self._chunk_size)
        except CannotCompileError as error:
            self._handle_failure(error, episodes[0] if name in self._shapes or not self._shapes else None)
            if self._obstacle is None:
                self._guard.keep(key, None)
            return None
        self._guard.keep(key, program)
        self.path, self._has_compiled = "compiled", True
        if name not in self._shapes:
            self._shapes.append(name)
        return program

    def _handle_failure(self, error: CannotCompileError, required: Episode | None) -> None:
        """Fall back to autograd, or raise if the compiled path was chosen and `required` is an episode."""
        if self.path is None:
            self._obstacle = error
        elif required is not None and not self._has_compiled:
            with randomness.set_apart(required.support_y.device):  # a mistake in the model raises as itself
                self._learner.predict_queries(required, [1])
            wish = "This run took the compiled path and keeps to it" if self._resumed else "engine is 'compiled'"
            remedy = "start a new run" if self._resumed else "choose the engine 'auto' or 'plain'"
            raise FewstepError(f"{wish}, but {error}. Fix that, or {remedy}.") from error
        else:
            self._warn_once(f"Some steps cannot be compiled, because {error}. What can be is compiled")

    def _warn_once(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s, and the rest go through ordinary autograd.", what)
