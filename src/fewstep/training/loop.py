"""What every outer loop does around its updates: validating, recording, saving and resuming."""

import abc
import contextlib
import dataclasses
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fewstep import randomness
from fewstep.errors import DivergenceError, FewstepError, advice, check_count, option
from fewstep.files import sole_writer
from fewstep.learners.base import Learner
from fewstep.training.checkpoint_folder import CheckpointFolder, resumable
from fewstep.training.checkpoints import Checkpoint, finite_or_null
from fewstep.training.distributed.process_group import ProcessGroup
from fewstep.training.distributed.startup import align
from fewstep.training.evaluation import Score
from fewstep.training.interrupts import deferred_signals

log = logging.getLogger("fewstep")

CHECKPOINT_SECONDS = 30.0
ROWS_PER_VALIDATION = 20

Saved = tuple[dict[str, Mapping[str, Tensor]], dict[str, Any]]  # groups of tensors, and JSON values


@dataclasses.dataclass
class History:
    """The rows of metrics.jsonl, and sums of what was measured since the last row. Checkpoints record these names."""

    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    loss_sum: float = 0.0
    loss_count: int = 0
    last: float = 0.0  # the latest update's loss
    seconds: float = 0.0
    training_seconds: float = 0.0  # without validation
    cpu_seconds: float = 0.0  # the same, summed over this process's threads
    noted_sums: dict[str, float] = dataclasses.field(default_factory=dict)

    def add_step(self, loss: float, noted: Mapping[str, float], seconds: float, cpu_seconds: float) -> None:
        self.training_seconds += seconds
        self.cpu_seconds += cpu_seconds
        self.loss_sum += loss
        self.loss_count, self.last = self.loss_count + 1, loss
        self.noted_sums = {name: self.noted_sums.get(name, 0.0) + value for name, value in noted.items()}

    def add_row(self, iteration: int, objective: str, score: Score | None) -> None:
        row: dict[str, Any] = {"iteration": iteration, objective: self.loss_sum / self.loss_count}
        row |= {name: total / self.loss_count for name, total in self.noted_sums.items()}
        row |= {clock: round(getattr(self, clock), 3) for clock in ("seconds", "training_seconds", "cpu_seconds")}
        if score is not None:
            row["validation"] = finite_or_null(dataclasses.asdict(score))
        self.rows.append(row)
        self.loss_sum, self.loss_count, self.noted_sums = 0.0, 0, {}


class Loop(abc.ABC):
    """The base of the supervised and the reinforcement-learning trainers.

    A checkpoint resumes only if it was made with the same `settings`.
    """

    _objective = "loss"  # the name of what `step` returns

    def __init__(self, learner: Learner, processes: ProcessGroup, settings: Mapping[str, object]) -> None:
        processes.check_same(settings, "Give each the same settings.")
        self.learner, self._processes, self._settings = learner, processes, settings
        self._device = next(learner.parameters()).device
        self._history = History()
        self._noted: dict[str, float] = {}  # what else the last update measured
        self._iteration = 0
        self._saved_in: Path | None = None

    @property
    def iteration(self) -> int:
        """How many outer updates have been made."""
        return self._iteration

    @abc.abstractmethod
    def step(self) -> float:
        """Make one outer update."""

    @abc.abstractmethod
    def _saved(self) -> Saved:
        """Return what a checkpoint holds besides the learner, the history and the global generators."""

    @abc.abstractmethod
    def _restore(self, saved: Checkpoint) -> None:
        """Load the learner and what `_saved` returned."""

    def _on_fit_start(self, repeat_callback: Callable[[], object]) -> None:  # noqa: B027 - overriding is optional
        """Called before `_fit`'s first update. `repeat_callback` calls the user's callback for the previous one."""

    def _fit(
        self,
        iterations: int,
        validate: Callable[[], Score] | None,
        validate_every: int,
        out: str | os.PathLike[str] | None,
        callback: Callable[[int, float, Score | None], object] | None,
    ) -> list[dict[str, Any]]:
        check_count("iterations", iterations)
        check_count("validate_every", validate_every)
        processes, row_every = self._processes, max(1, min(validate_every, iterations) // ROWS_PER_VALIDATION)
        plan = {"iterations": iterations, "validate_every": validate_every, "validating": validate is not None}
        processes.check_same(plan, "Call fit with the same arguments in each.")
        align(processes, self.learner)

        def validated(validate: Callable[[], Score], folder: CheckpointFolder | None) -> Score:
            with randomness.set_apart(self._device):
                score = validate()
            if not math.isfinite(score.mean) and processes.is_main:
                names = advice("--inner-lr or --test-steps", "the learner's `lr` or `validation_steps`")
                log.warning("The validation score is not finite. If adapting diverges, lower %s.", names)
            if folder is not None:
                folder.save_if_best(self.learner, self._iteration, score)
            return score

        def advance(folder: CheckpointFolder | None) -> bool:
            """Make and record one update, and return whether a checkpoint is due."""
            started, cpu_started = time.perf_counter(), time.process_time()
            value, score = self.step(), None
            clocks = time.perf_counter() - started, time.process_time() - cpu_started
            self._history.add_step(value, self._noted, *clocks)
            due = self._iteration % validate_every == 0 or self._iteration == iterations
            if due and validate is not None:
                score = validated(validate, folder)
            self._history.seconds += time.perf_counter() - started
            if due or self._iteration % row_every == 0:
                self._history.add_row(self._iteration, self._objective, score)
            if callback is not None:
                callback(self._iteration, value, score)
            return due

        with processes.synchronized(), self._open(out) as folder:
            if validate is not None and self._iteration == 0:
                for _ in self.learner.starting_points():
                    validated(validate, folder)
            # The first step may compile, so Ctrl-C must act at once. There is nothing new to lose yet.
            if self._iteration < iterations:
                self._on_fit_start(lambda: callback and callback(self._iteration, self._history.last, None))
                advance(folder)
                self._save(folder)
            while self._iteration < iterations:
                save_at = time.monotonic() + CHECKPOINT_SECONDS
                with deferred_signals() as signals:
                    while not (advance(folder) or processes.any(signals or time.monotonic() > save_at)):
                        pass
                    self._save(folder)
                    signals.extend(number for theirs in processes.gather(list(signals)) for number in theirs)
        return list(self._history.rows)

    @contextlib.contextmanager
    def _open(self, out: str | os.PathLike[str] | None) -> Iterator[CheckpointFolder | None]:
        """Lock `out` and resume from it. Only the first process touches the folder, and the others get None."""
        path = self._processes.from_main(lambda: None if out is None else Path(out))
        if path is None:
            yield None
            return
        with sole_writer(path) if self._processes.is_main else contextlib.nullcontext():
            folder = CheckpointFolder(path) if self._processes.is_main else None
            if saved := self._processes.from_main(lambda: resumable(path)):
                self._resume(saved)
                if folder is not None:
                    folder.frozen.reuse(saved, self.learner)
            del saved  # it holds a second copy of the weights
            self._save(folder)
            self._saved_in = path.resolve()
            try:
                yield folder
            except DivergenceError:
                if folder is not None:
                    folder.roll_back(self._iteration)
                raise

    def _save(self, folder: CheckpointFolder | None) -> None:
        if folder is None:
            return
        (tensors, state), (generators, python_generators) = self._saved(), randomness.capture(self._device)
        state |= {
            "iteration": self._iteration,
            "settings": self._settings,
            "history": dataclasses.asdict(self._history),
            "random": python_generators,
        }
        metrics = "".join(json.dumps(row) + "\n" for row in self._history.rows).encode()
        folder.save_latest(self.learner, tensors | {"random": generators}, state, metrics)

    def _resume(self, saved: Checkpoint) -> None:
        folder, state = saved.path.parent, saved.state
        for name, value in state["settings"].items():
            if self._settings.get(name, value) != value:
                raise FewstepError(
                    f"{folder} was trained with {name} = {value!r}, not {self._settings[name]!r}. "
                    f"Use the same settings to resume, or choose another folder for {option('out')}."
                )
        if folder.resolve() == self._saved_in and state["iteration"] <= self._iteration:
            return  # the checkpoint is this trainer's own, and the trainer may have gone on since
        if self._iteration > 0 and folder.resolve() != self._saved_in:
            raise FewstepError(
                f"{folder} holds the checkpoint of another trainer, and this one has already made updates. "
                "Resume with a new Trainer, or choose another folder for `out`."
            )
        self._restore(saved)
        randomness.restore(self._device, saved.tensors["random"], state["random"])
        self._iteration, self._history = state["iteration"], History(**state["history"])
