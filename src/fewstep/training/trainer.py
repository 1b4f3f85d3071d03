"""The outer loop."""

import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fewstep import randomness
from fewstep.data.episode import Episode
from fewstep.data.placing import drawn_on
from fewstep.data.stream import TaskStream
from fewstep.data.transfer import upload
from fewstep.engine.engine import Engine, EngineChoice
from fewstep.engine.precision import Precision
from fewstep.errors import DivergenceError, FewstepError, check_count
from fewstep.files import sole_writer
from fewstep.learners.base import Learner, Optimizer
from fewstep.learners.batch import Batch
from fewstep.training import checkpoints
from fewstep.training.distributed.joining import align, claim_card, join
from fewstep.training.distributed.sharing import Sharing
from fewstep.training.distributed.team import ALONE
from fewstep.training.evaluation import Score, score_share, take_share
from fewstep.training.feed import Feed
from fewstep.training.history import History
from fewstep.training.interrupts import deferred_stop
from fewstep.training.keeper import Keeper, Snapshot
from fewstep.training.outer import OuterOptimizer, OuterSettings
from fewstep.training.schedules import Schedule

log = logging.getLogger("fewstep")

CHECKPOINT_SECONDS = 30.0
ROWS_PER_VALIDATION = 20


class Trainer:
    """Meta-train a learner, on the compiled path where that is faster and the model allows.

    Args:
        learner: what to train, in place.
        tasks: any iterable of episodes. One that ends is gone through again.
        batch_size: tasks per outer update.
        precision: "fp32" computes in the model's own floating type. With "bf16", its layers multiply in bfloat16.
        optimizer: "adam", or "sgd" with Nesterov's `momentum`. By default Adam, and SGD for Reptile.
        lr: the outer rate of the model's weights. By default 1e-3, and 1 for Reptile.
        weight_decay: this multiple of the model's weights is added to their gradient, after clipping.
        preconditioner_lr: the outer rate of the preconditioner. By default `lr`.
        clip: the largest norm of the whole meta-gradient.
        schedule: maps the number of finished iterations to a factor on both rates.
        engine: "auto" compiles where that is faster, and says so once if it cannot. "compiled" and "plain" insist.
        chunk_size: the most tasks to compute at once. By default, as many as pay off and fit in memory.
        device: where to move the learner. Episodes follow it.
        distributed: share the work among torchrun's processes, each of which makes the same calls.
    """

    def __init__(
        self,
        learner: Learner,
        tasks: Iterable[Episode] | Iterable[Sequence[torch.Tensor]],
        batch_size: int = 4,
        precision: Precision = "fp32",
        *,
        optimizer: Optimizer | None = None,
        lr: float | None = None,
        preconditioner_lr: float | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        clip: float | None = None,
        schedule: Schedule | None = None,
        engine: EngineChoice = "auto",
        chunk_size: int | None = None,
        device: torch.device | str | None = None,
        distributed: bool = False,
    ) -> None:
        if not isinstance(learner, Learner):
            raise FewstepError(f"Trainer takes a learner, not a {type(learner).__name__}. Use fewstep.MAML(model).")
        check_count("batch_size", batch_size)
        if isinstance(tasks, TaskStream) and tasks._labels_are_global != learner._labels_are_global:
            raise FewstepError(
                "Classical training takes ImageSet.batches, in which a label always names the same class. "
                "The other learners take tasks, in which labels are drawn afresh."
            )
        optimizer = optimizer or learner._outer[0]
        if lr is None:
            lr = learner._outer[1] if optimizer == learner._outer[0] else Learner._outer[1]
        rates = lr, lr if preconditioner_lr is None else preconditioner_lr
        outer = OuterSettings(optimizer, *rates, clip, momentum, weight_decay)
        self._team = team = join() if distributed else ALONE
        with team.together():
            claim_card(team, device)
            self.learner = learner if device is None else learner.to(usable_device(device))
        self._optimizer = OuterOptimizer(learner, outer)
        self._engine = Engine(learner, engine, chunk_size, precision)
        self._fast = engine != "plain"
        self._device = next(learner.parameters()).device
        self._feed = Feed(tasks if self._device.type == "cpu" else drawn_on(self._device, tasks), learner._episode)
        self._batch_size = int(batch_size)
        self._schedule = schedule
        self._history = History()
        self._iteration = 0
        self._saved_in: Path | None = None
        # What a checkpoint must have been made with. A schedule is a function, and cannot be compared.
        self._settings = {"batch_size": int(batch_size), **dataclasses.asdict(outer), **learner._settings()}
        self._has_buffers = next(learner.buffers(), None) is not None
        self._sharing = Sharing(team, learner, self._engine, self._batch_size) if team.size > 1 else None
        team.check_same(self._settings, "Give each the same settings.")
        align(team, learner)

    @property
    def iteration(self) -> int:
        """How many outer updates have been made."""
        return self._iteration

    @property
    def engine(self) -> str | None:
        """The path taken, "compiled" or "plain". With "auto" it is None before the first step."""
        return self._engine.path

    def step(self) -> float:
        """Make one outer update, and return the batch's mean loss.

        Raises:
            DivergenceError: the loss or the meta-gradient is not finite. The learner is left as it was.
        """
        if self._sharing is None:
            return self._update(self._feed.draw(self._batch_size), range(self._batch_size))
        with self._team.telling():
            places = self._sharing.tasks()
            return self._update(self._feed.draw_share(self._batch_size, places), places)

    def _update(self, episodes: list[Episode], places: range) -> float:
        """`episodes` are the tasks at `places` in the batch. Other processes hold the rest."""
        if self._device.type != "cpu":
            episodes = [Episode(*(upload(tensor, self._device) for tensor in episode)) for episode in episodes]
        factor = 1.0 if self._schedule is None else self._schedule(self._iteration)
        self.learner._reach(self._iteration)
        before = [buffer.clone() for buffer in self.learner.buffers()] if self._has_buffers else []
        seed = torch.initial_seed()
        streams = [randomness.Stream(self._device, seed, self._iteration, task) for task in places]
        try:
            results = (
                self._engine.results(episodes, Batch(len(episodes), streams))
                if self._sharing is None
                else self._sharing.results(episodes, streams)
            )
            loss = self._optimizer.step(results, self._batch_size, factor)
        except DivergenceError as error:
            for buffer, old in zip(self.learner.buffers(), before, strict=False):
                buffer.detach().copy_(old)
            if not self._team.anyone(not all(tensor.isfinite().all() for episode in episodes for tensor in episode)):
                advice = "Lower the inner or the outer rate, or clip the meta-gradient."
            else:
                advice = "An episode of this batch holds NaN or infinity: mend the data."
            raise DivergenceError(f"Training diverged at iteration {self._iteration + 1}: {error}. {advice}") from None
        self._iteration += 1
        return loss

    def fit(
        self,
        iterations: int,
        *,
        validation: Iterable[Episode] | None = None,
        validate_every: int = 500,
        validation_episodes: int | None = None,
        validation_steps: int | None = None,
        out: str | os.PathLike[str] | None = None,
        callback: Callable[[int, float, Score | None], object] | None = None,
    ) -> list[dict[str, Any]]:
        """Train until `iterations` updates have been made in all, and return the rows of metrics.jsonl.

        Args:
            iterations: the total, those of an earlier call or a resumed checkpoint included.
            validation: held-out tasks, scored every `validate_every` iterations and at the end.
            validation_episodes: how many of them. By default all of a list, or 600 from a stream.
            validation_steps: adaptation steps in validation. By default as many as in training.
            out: a folder for the latest and the best checkpoint. If it holds one, training resumes from there.
            callback: called after each update with the iteration, its loss, and the score if it was validated.
        """
        check_count("iterations", iterations)
        check_count("validate_every", validate_every)
        row_every = max(1, min(validate_every, iterations) // ROWS_PER_VALIDATION)
        team = self._team
        with team.together(), randomness.set_apart(self._device):
            held_out = None if validation is None else list(take_share(team, validation, validation_episodes))
            if held_out == [] and team.leads:
                raise FewstepError("There are no validation tasks. A generator can be used once only: pass a list.")
        plan = {"iterations": iterations, "validate_every": validate_every, "validating": validation is not None}
        team.check_same(plan, "Call fit with the same arguments in each.")
        align(team, self.learner)

        def advance(keeper: Keeper | None) -> bool:
            """One update with its records. Returns whether a checkpoint is due."""
            started, cpu_started = time.perf_counter(), time.process_time()
            loss, score = self.step(), None
            self._history.add_loss(loss, time.perf_counter() - started, time.process_time() - cpu_started)
            due = self._iteration % validate_every == 0 or self._iteration == iterations
            if due and held_out is not None:
                with randomness.set_apart(self._device):
                    score = score_share(team, self.learner, held_out, validation_steps, fast=self._fast).summary()
                if not math.isfinite(score.mean) and team.leads:
                    log.warning("Adapting diverges on validation tasks. Lower the inner rate, or take fewer steps.")
                if keeper is not None:
                    keeper.offer_best(self.learner, self._iteration, score)
            self._history.seconds += time.perf_counter() - started
            if due or self._iteration % row_every == 0:
                self._history.add_row(self._iteration, score)
            if callback is not None:
                callback(self._iteration, loss, score)
            return due

        with team.together(), self._keeping(out) as keeper:
            # The first step compiles, so Ctrl-C must act at once. It has nothing new to lose.
            if self._iteration < iterations:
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
        generators, python_generators = randomness.capture(self._device)
        tensors = {
            "learner": self.learner.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "random": generators,
        }
        state = {
            "iteration": self._iteration,
            "tasks": self._feed.state_dict(),
            "engine": self._engine.state_dict(),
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
        self._engine.load_state_dict(state["engine"])
        saved.load_into(self.learner)
        self._optimizer.load_state_dict(saved.tensors["optimizer"])
        self._feed.load_state_dict(state["tasks"])
        randomness.restore(self._device, saved.tensors["random"], state["random"])
        self._iteration, self._history = state["iteration"], History(**state["history"])


def usable_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each backend has its own way to be absent
        cause = str(error).strip().splitlines()[0][:120]
        raise FewstepError(f"The device {str(name)!r} cannot be used ({cause}). Use 'cpu', or one you have.") from None
    return device
