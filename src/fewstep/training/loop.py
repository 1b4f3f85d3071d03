"""What every outer loop does around its updates: validating, recording, saving and resuming."""

import abc
import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fewstep import randomness
from fewstep.errors import DivergenceError, FewstepError, check_count
from fewstep.files import sole_writer
from fewstep.learners.base import Learner
from fewstep.training import checkpoints
from fewstep.training.distributed.joining import align
from fewstep.training.distributed.team import Team
from fewstep.training.evaluation import Score
from fewstep.training.history import History
from fewstep.training.interrupts import deferred_stop
from fewstep.training.keeper import Keeper, Snapshot

log = logging.getLogger("fewstep")

CHECKPOINT_SECONDS = 30.0
ROWS_PER_VALIDATION = 20

Saved = tuple[dict[str, Mapping[str, Tensor]], dict[str, Any]]  # groups of tensors, and JSON values


class Loop(abc.ABC):
    """`settings` are what a checkpoint must have been made with."""

    _objective = "loss"  # what `step` returns

    def __init__(self, learner: Learner, team: Team, settings: Mapping[str, object]) -> None:
        team.check_same(settings, "Give each the same settings.")
        self.learner, self._team, self._settings = learner, team, settings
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
        """What a checkpoint holds besides the learner, the history and the global generators."""

    @abc.abstractmethod
    def _restore(self, saved: checkpoints.Checkpoint) -> None:
        """Take back the learner and what `_saved` gave."""

    def _before_going_on(self, repeat_callback: Callable[[], object]) -> None:  # noqa: B027 - most have nothing to do
        """Called before `_fit`'s first update, with a way to call the callback again for the one before."""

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
        team, row_every = self._team, max(1, min(validate_every, iterations) // ROWS_PER_VALIDATION)
        plan = {"iterations": iterations, "validate_every": validate_every, "validating": validate is not None}
        team.check_same(plan, "Call fit with the same arguments in each.")
        align(team, self.learner)

        def advance(keeper: Keeper | None) -> bool:
            """One update with its records. Returns whether a checkpoint is due."""
            started, cpu_started = time.perf_counter(), time.process_time()
            value, score = self.step(), None
            clocks = time.perf_counter() - started, time.process_time() - cpu_started
            self._history.add_step(value, self._noted, *clocks)
            due = self._iteration % validate_every == 0 or self._iteration == iterations
            if due and validate is not None:
                with randomness.set_apart(self._device):
                    score = validate()
                if not math.isfinite(score.mean) and team.leads:
                    log.warning("Adapting diverges on validation tasks. Lower the inner rate, or take fewer steps.")
                if keeper is not None:
                    keeper.offer_best(self.learner, self._iteration, score)
            self._history.seconds += time.perf_counter() - started
            if due or self._iteration % row_every == 0:
                self._history.add_row(self._iteration, self._objective, score)
            if callback is not None:
                callback(self._iteration, value, score)
            return due

        with team.together(), self._keeping(out) as keeper:
            # The first step may compile, so Ctrl-C must act at once. It has nothing new to lose.
            if self._iteration < iterations:
                self._before_going_on(lambda: callback and callback(self._iteration, self._history.last, None))
                advance(keeper)
                self._save(keeper)
            while self._iteration < iterations:
                save_at = time.monotonic() + CHECKPOINT_SECONDS
                with deferred_stop() as stop:
                    while not (advance(keeper) or team.anyone(stop or time.monotonic() > save_at)):
                        pass
                    self._save(keeper)
                    stop.extend(number for theirs in team.gather(list(stop)) for number in theirs)
        return list(self._history.rows)

    @contextlib.contextmanager
    def _keeping(self, out: str | os.PathLike[str] | None) -> Iterator[Keeper | None]:
        """Resume from `out`. Only the first process opens it, and has a keeper."""
        folder = self._team.from_leader(lambda: None if out is None else Path(out))
        if folder is None:
            yield None
            return
        with sole_writer(folder) if self._team.leads else contextlib.nullcontext():
            keeper = Keeper(folder) if self._team.leads else None
            if saved := self._team.from_leader(lambda: keeper.latest() if keeper else None):
                self._resume(saved)
            self._save(keeper)
            self._saved_in = folder.resolve()
            try:
                yield keeper
            except DivergenceError:
                if keeper is not None:
                    keeper.withdraw(self._iteration)
                raise

    def _save(self, keeper: Keeper | None) -> None:
        if keeper is None:
            return
        (tensors, state), (generators, python_generators) = self._saved(), randomness.capture(self._device)
        tensors |= {"learner": self.learner.state_dict(), "random": generators}
        state |= {
            "iteration": self._iteration,
            "settings": self._settings,
            "history": dataclasses.asdict(self._history),
            "random": python_generators,
        }
        keeper.keep(Snapshot(self._iteration, checkpoints.encode(tensors, state), self._history.json_lines()))

    def _resume(self, saved: checkpoints.Checkpoint) -> None:
        folder, state = saved.path.parent, saved.state
        for name, value in state["settings"].items():
            if self._settings.get(name, value) != value:
                raise FewstepError(
                    f"{folder} was trained with {name} = {value!r}, not {self._settings[name]!r}. "
                    "Use the same settings to resume, or choose another folder."
                )
        if folder.resolve() == self._saved_in and state["iteration"] <= self._iteration:
            return  # the checkpoint is this trainer's own, and it may have gone on since
        if self._iteration > 0 and folder.resolve() != self._saved_in:
            raise FewstepError(
                f"{folder} holds the checkpoint of another trainer, and this one has already made updates. "
                "Resume with a new Trainer, or choose another folder."
            )
        self._restore(saved)
        randomness.restore(self._device, saved.tensors["random"], state["random"])
        self._iteration, self._history = state["iteration"], History(**state["history"])
