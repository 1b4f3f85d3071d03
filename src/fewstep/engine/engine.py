"""The meta-gradient of a batch, by the compiled path where it can be and the plain one where it cannot."""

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

    `path` is None until the first batch has settled it, unless it was chosen outright.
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
        self._insists = choice == "compiled"
        self._chunk_size = chunk_size
        self.half = precision == "bf16"
        self._resumed = False
        self.changes = 0  # counts the steps at which the learner's layers or settings may have changed
        self._shapes: list[str] = []  # those that are compiled, in order of arrival
        self._guard = Guard[Program | None](learner)
        self._hooked = False
        self._has_compiled = False
        self._obstacle: CannotCompileError | None = None  # why the first batch was not compiled
        self._mapper = Mapper(learner, self.half, chunk_size)
        self._noticed = False
        if self.half and weight.is_cpu:
            convolutional = has_convolutions(learner)
            warn_if_slower(convolutional, native=convolutional and choice != "plain" and available())

    def results(self, episodes: Sequence[Episode], batch: Batch) -> Iterator[Sequence[Tensor]]:
        """[loss, *gradients] for one part of the episodes after another. Their sum is the episodes'."""
        if self.path == "plain" or not self._guard.check():
            self._on_change()
        return self._results(episodes, batch)

    def state_dict(self) -> dict[str, Any]:
        return {"path": self.path, "shapes": self._shapes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keep to the path that a run took, since the two round differently."""
        if state["path"] is not None:
            if self.path not in (None, state["path"]):
                raise FewstepError(f"This run took the {state['path']} path and keeps to it. Choose the engine 'auto'.")
            self.path, self._shapes, self._resumed = state["path"], list(state["shapes"]), True

    def _on_change(self) -> None:
        self.changes += 1
        self._learner.check_model()
        self._hooked = self.path != "plain" and not self._insists and has_hooks(self._learner)
        if self.path is None and not self._learner.compiles_by_default:
            self.path = None if runs_directly(self._learner) and not self._hooked else "plain"

    def _results(self, episodes: Sequence[Episode], batch: Batch) -> Iterator[Sequence[Tensor]]:
        self._obstacle = None
        if self._hooked:
            self._give_up(CannotCompileError("the model has hooks, which expect to see each pass"), None)
        if self._learner.tasks_interact:
            yield self._in_lockstep(episodes, batch)
        else:
            groups = defaultdict(list)
            for index, episode in enumerate(episodes):
                groups[self._shape(episode)].append(index)
            for shape, members in groups.items():
                group, streams = [episodes[i] for i in members], [batch.streams[i] for i in members]
                yield from self._of_one_shape(shape, group, streams, alone=len(groups) == 1)
        # Only now, because a mistake in the model or the data stops a trace too, and has then raised as itself.
        if self._obstacle is not None:
            self.path = "plain"
            log.warning("Taking the plain path, which is slower, because %s.", self._obstacle)

    def _is_eager(self) -> bool:
        return self.path == "plain" or self._hooked or self._obstacle is not None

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
            yield self._untraced([episode], Batch(1, [stream]))

    def _in_lockstep(self, episodes: Sequence[Episode], batch: Batch) -> Sequence[Tensor]:
        if self._is_eager():
            return self._untraced(episodes, batch)

        def mapper(function: Any, rows: Any, streams: Sequence[Stream]) -> list[Any]:
            if (results := self._mapper(function, rows, streams)) is not None:
                self.path, self._has_compiled = "compiled", True
                return results
            if self._mapper.failure is not None:
                self._give_up(self._mapper.failure, episodes[0])
            with modes(self.half, forms=False):
                return batch.each(function, rows)

        self._mapper.new_step = True
        return task_gradient(self._learner, *episodes, batch=dataclasses.replace(batch, mapper=mapper))

    def _untraced(self, episodes: Sequence[Episode], batch: Batch) -> Sequence[Tensor]:
        """Ordinary autograd. On the compiled path, a conv net still gets the kernels."""
        with modes(self.half, forms=self.path == "compiled" and runs_directly(self._learner), fusing=False):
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
            self._notice(f"Episodes come in many sizes. The first {MAX_SHAPES} are compiled")
            return None
        if not self._guard.is_settled():
            self._notice(
                "A Python value that the step reads has changed. Steps are compiled while such values stay the same"
            )
            return None
        try:
            with self._guard.tracing():
                program = compile_program(self._learner, episodes, self.half, self._chunk_size)
        except CannotCompileError as error:
            self._give_up(error, episodes[0] if name in self._shapes or not self._shapes else None)
            if self._obstacle is None:
                self._guard.keep(key, None)
            return None
        self._guard.keep(key, program)
        self.path, self._has_compiled = "compiled", True
        if name not in self._shapes:
            self._shapes.append(name)
        return program

    def _give_up(self, error: CannotCompileError, required: Episode | None) -> None:
        """`required` is an episode that has to be compiled, if that path was chosen."""
        if self.path is None:
            self._obstacle = error
        elif required is not None and not self._has_compiled:
            with randomness.set_apart(required.support_y.device):  # a mistake in the model raises as itself
                self._learner.predict_queries(required, [1])
            wish = "This run took the compiled path and keeps to it" if self._resumed else "engine is 'compiled'"
            remedy = "start a new run" if self._resumed else "choose the engine 'auto' or 'plain'"
            raise FewstepError(f"{wish}, but {error}. Mend that, or {remedy}.") from error
        else:
            self._notice(f"Some steps cannot be compiled, because {error}. What can be is compiled")

    def _notice(self, what: str) -> None:
        if not self._noticed:
            self._noticed = True
            log.warning("%s, and the rest go through ordinary autograd.", what)
