"""The meta-gradient of a batch, by the compiled path where it can be and the plain one where it cannot."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fewstep.data.episode import Episode
from fewstep.engine.compiling import CannotCompileError, compile_program
from fewstep.engine.plain import task_gradient
from fewstep.engine.program import Program
from fewstep.engine.tracing import settings
from fewstep.errors import FewstepError, check_choice, check_count
from fewstep.learners.base import Learner
from fewstep.learners.batch import Batch

log = logging.getLogger("fewstep")

EngineChoice = Literal["auto", "compiled", "plain"]

MAX_SHAPES = 3  # each costs a compilation, so later shapes of episode take the plain path
MAX_COMPILATIONS = 8  # reached only by a learner whose attributes keep changing


class Engine:
    """Sums meta-losses and meta-gradients over a batch of tasks.

    `path` is None until the first batch has settled it, unless it was chosen outright.
    """

    def __init__(self, learner: Learner, choice: EngineChoice = "auto", chunk_size: int | None = None) -> None:
        check_choice("engine", choice, get_args(EngineChoice))
        if chunk_size is not None:
            check_count("chunk_size", chunk_size)
        self.path: str | None = None if choice == "auto" else choice
        self._learner = learner
        self._modules = list(learner.modules())
        self._chunk_size = chunk_size
        self._resumed = False
        self._shapes: list[str] = []  # those that are compiled, in order of arrival
        self._programs: dict[Hashable, Program | None] = {}
        self._noticed = False

    def results(self, episodes: Sequence[Episode], batch: Batch) -> Iterator[Sequence[Tensor]]:
        """[loss, *gradients] for one part of the episodes after another. Their sum is the episodes'."""
        if self._learner._tasks_interact:
            self.path = "plain"
            yield task_gradient(self._learner, *episodes, batch=batch)
            return
        for episode, stream in zip(episodes, batch.streams, strict=True):
            tensors = self._tensors()
            program = self._program(self._shape(episode), [episode], tensors)
            with stream.active():
                result = (
                    task_gradient(self._learner, episode)
                    if program is None
                    else next(program.results(tensors, [episode]))
                )
            yield result

    def state_dict(self) -> dict[str, Any]:
        return {"path": self.path, "shapes": self._shapes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keep to the path that a run took, since the two round differently."""
        if state["path"] is not None:
            if self.path not in (None, state["path"]):
                raise FewstepError(f"This run took the {state['path']} path and keeps to it. Choose the engine 'auto'.")
            self.path, self._shapes, self._resumed = state["path"], list(state["shapes"]), True

    def _shape(self, episode: Episode) -> Hashable:
        shape, classes = tuple([(tensor.shape, tensor.dtype) for tensor in episode]), self._learner._classes(episode)
        return shape if classes is None else (*shape, classes)

    def _tensors(self) -> list[Tensor]:
        """`tensors_of(learner).values()` at a tenth of the cost, which shows beside a compiled step."""
        parameters = (tensor for module in self._modules for tensor in module._parameters.values())
        buffers = (tensor for module in self._modules for tensor in module._buffers.values())
        return list({id(tensor): tensor for tensor in (*parameters, *buffers) if tensor is not None}.values())

    def _program(self, shape: Hashable, episodes: Sequence[Episode], tensors: Sequence[Tensor]) -> Program | None:
        if self.path is None and not self._learner._compiles_by_default:
            self.path = "plain"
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
        program = self._programs[key] = self._compile(episodes, required=name in self._shapes or not self._shapes)
        if program is not None and name not in self._shapes:
            self._shapes.append(name)
        return program

    def _compile(self, episodes: Sequence[Episode], required: bool) -> Program | None:
        try:
            program = compile_program(self._learner, episodes, self._chunk_size)
        except CannotCompileError as error:
            # A mistake in the model or the data stops a trace too. Let it raise as itself, in eager mode.
            with torch.random.fork_rng():
                self._learner._predictions(episodes[0], [1])
            if self.path is None:
                self.path = "plain"
                log.warning("Taking the plain path, which is slower, because %s.", error)
            elif required and not self._programs:
                wish = "This run took the compiled path and keeps to it" if self._resumed else "engine is 'compiled'"
                remedy = "start a new run" if self._resumed else "choose the engine 'auto' or 'plain'"
                raise FewstepError(f"{wish}, but {error}. Mend that, or {remedy}.") from error
            else:
                self._notice(f"Some episodes cannot be compiled, because {error}. What can be is compiled")
            return None
        self.path = "compiled"
        return program

    def _notice(self, what: str) -> None:
        if not self._noticed:
            self._noticed = True
            log.warning("%s, and the rest take the plain path.", what)
