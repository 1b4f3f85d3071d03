"""The meta-gradient of a batch, by the compiled path where it can be and the plain one where it cannot."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.engine.compiling import compile_program, has_convolutions, runs_directly
from fewstep.engine.failures import CannotCompileError
from fewstep.engine.mapping import Mapper
from fewstep.engine.native.library import available
from fewstep.engine.plain import is_watched, task_gradient
from fewstep.engine.precision import Precision, warn_if_slower
from fewstep.engine.program import Program
from fewstep.engine.tracing import modes, settings
from fewstep.errors import FewstepError, check_choice, check_count
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch
from fewstep.randomness import Stream

log = logging.getLogger("fewstep")

EngineChoice = Literal["auto", "compiled", "plain"]

MAX_SHAPES = 3  # each costs a compilation, so later shapes of episode are not traced
MAX_COMPILATIONS = 8  # reached only by a learner whose attributes keep changing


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
        self._modules = list(learner.modules())
        self._chunk_size = chunk_size
        self.half = precision == "bf16"
        self._resumed = False
        self._shapes: list[str] = []  # those that are compiled, in order of arrival
        self._programs: dict[Hashable, Program | None] = {}
        self._mapper = Mapper(learner, self.half, chunk_size)
        self._noticed = False
        if self.half and weight.is_cpu:
            convolutional = has_convolutions(learner)
            warn_if_slower(convolutional, native=convolutional and choice != "plain" and available())

    def results(self, episodes: Sequence[Episode], batch: Batch) -> Iterator[Sequence[Tensor]]:
        """[loss, *gradients] for one part of the episodes after another. Their sum is the episodes'."""
        if self.path is None and not self._learner._compiles_by_default:
            self.path = None if runs_directly(self._learner) and not is_watched(self._learner) else "plain"
        if self._learner._tasks_interact:
            yield self._in_lockstep(episodes, batch)
            return
        groups = defaultdict(list)
        for index, episode in enumerate(episodes):
            groups[self._shape(episode)].append(index)
        for shape, members in groups.items():
            group, streams = [episodes[i] for i in members], [batch.streams[i] for i in members]
            yield from self._of_one_shape(shape, group, streams, alone=len(groups) == 1)

    def state_dict(self) -> dict[str, Any]:
        return {"path": self.path, "shapes": self._shapes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keep to the path that a run took, since the two round differently."""
        if state["path"] is not None:
            if self.path not in (None, state["path"]):
                raise FewstepError(f"This run took the {state['path']} path and keeps to it. Choose the engine 'auto'.")
            self.path, self._shapes, self._resumed = state["path"], list(state["shapes"]), True

    def _of_one_shape(
        self, shape: Hashable, episodes: list[Episode], streams: list[Stream], alone: bool
    ) -> Iterator[Sequence[Tensor]]:
        tensors, done = self._tensors(), 0
        # Groups of a mixed batch vary in number, so they go task by task and share one program per shape.
        while program := self._program(shape, episodes if alone else episodes[:1], tensors):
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
            self._programs.clear()
        for episode, stream in zip(episodes[done:], streams[done:], strict=True):
            yield self._untraced([episode], Batch(1, [stream]))

    def _in_lockstep(self, episodes: Sequence[Episode], batch: Batch) -> Sequence[Tensor]:
        if self.path == "plain":
            return self._untraced(episodes, batch)

        def mapper(function: Any, rows: Any, streams: Sequence[Stream]) -> list[Any]:
            if (results := self._mapper(function, rows, streams)) is not None:
                self.path = "compiled"
                return results
            if self._mapper.failure is not None and self.path != "plain":
                self._give_up(self._mapper.failure, episodes[0], required=True)
            with modes(self.half, forms=False):
                return batch.each(function, rows)

        return task_gradient(self._learner, *episodes, batch=dataclasses.replace(batch, mapper=mapper))

    def _untraced(self, episodes: Sequence[Episode], batch: Batch) -> Sequence[Tensor]:
        """Ordinary autograd. On the compiled path, a conv net still gets the kernels."""
        with modes(self.half, forms=self.path == "compiled" and runs_directly(self._learner), fusing=False):
            return task_gradient(self._learner, *episodes, batch=batch)

    def _shape(self, episode: Episode) -> Hashable:
        shape, classes = tuple([(tensor.shape, tensor.dtype) for tensor in episode]), self._learner._classes(episode)
        return shape if classes is None else (*shape, classes)

    def _tensors(self) -> list[Tensor]:
        """`tensors_of(learner).values()` at a tenth of the cost, which shows beside a compiled step."""
        parameters = (tensor for module in self._modules for tensor in module._parameters.values())
        buffers = (tensor for module in self._modules for tensor in module._buffers.values())
        return list({id(tensor): tensor for tensor in (*parameters, *buffers) if tensor is not None}.values())

    def _program(self, shape: Hashable, episodes: Sequence[Episode], tensors: Sequence[Tensor]) -> Program | None:
        if self.path == "plain":
            return None
        layout = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
        key = (shape, len(episodes), id(self._learner.loss), *layout, *settings(self._modules))
        if key in self._programs:
            return self._programs[key]
        name = repr((shape, len(episodes)))
        if name not in self._shapes and len(self._shapes) >= MAX_SHAPES:
            self._notice(f"Episodes come in many sizes. The first {MAX_SHAPES} are compiled")
            return None
        if len(self._programs) >= MAX_COMPILATIONS:
            self._notice(f"The learner's attributes keep changing. The first {MAX_COMPILATIONS} settings are compiled")
            return None
        try:
            self._programs[key] = compile_program(self._learner, episodes, self.half, self._chunk_size)
        except CannotCompileError as error:
            self._give_up(error, episodes[0], required=name in self._shapes or not self._shapes)
            self._programs[key] = None
            return None
        self.path = "compiled"
        if name not in self._shapes:
            self._shapes.append(name)
        return self._programs[key]

    def _give_up(self, error: CannotCompileError, episode: Episode, required: bool) -> None:
        # A mistake in the model or the data stops a trace too. Let it raise as itself, in eager mode.
        with torch.random.fork_rng():
            self._learner._predictions(episode, [1])
        if self.path is None:
            self.path = "plain"
            log.warning("Taking the plain path, which is slower, because %s.", error)
        elif required and not self._programs:
            wish = "This run took the compiled path and keeps to it" if self._resumed else "engine is 'compiled'"
            remedy = "start a new run" if self._resumed else "choose the engine 'auto' or 'plain'"
            raise FewstepError(f"{wish}, but {error}. Mend that, or {remedy}.") from error
        else:
            self._notice(f"Some episodes cannot be compiled, because {error}. What can be is compiled")

    def _notice(self, what: str) -> None:
        if not self._noticed:
            self._noticed = True
            log.warning("%s, and the rest go through ordinary autograd.", what)
