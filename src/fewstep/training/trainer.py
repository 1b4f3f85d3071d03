"""The outer loop of supervised meta-learning."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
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
from fewstep.learners.base import Learner, Optimizer
from fewstep.learners.batch import Batch
from fewstep.training.checkpoints import Checkpoint
from fewstep.training.distributed.joining import align, claim_card, join
from fewstep.training.distributed.sharing import Sharing
from fewstep.training.distributed.team import ALONE
from fewstep.training.evaluation import Score, score_share, take_share
from fewstep.training.feed import Feed
from fewstep.training.loop import Loop, Saved
from fewstep.training.outer import OuterOptimizer, OuterSettings
from fewstep.training.schedules import Schedule


class Trainer(Loop):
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
        team = join() if distributed else ALONE
        with team.together():
            claim_card(team, device)
            learner = learner if device is None else learner.to(usable_device(device))
        self._optimizer = OuterOptimizer(learner, outer)
        self._engine = Engine(learner, engine, chunk_size, precision)
        self._fast = engine != "plain"
        self._batch_size = int(batch_size)
        self._schedule = schedule
        self._has_buffers = next(learner.buffers(), None) is not None
        self._sharing = Sharing(team, learner, self._engine, self._batch_size) if team.size > 1 else None
        # A schedule is a function, and cannot be compared with a checkpoint's.
        settings = {"batch_size": self._batch_size, **dataclasses.asdict(outer), **learner._settings()}
        super().__init__(learner, team, settings)
        self._feed = Feed(tasks if self._device.type == "cpu" else drawn_on(self._device, tasks), learner._episode)
        align(team, learner)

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
        team = self._team
        with team.together(), randomness.set_apart(self._device):
            held_out = [] if validation is None else list(take_share(team, validation, validation_episodes))
            if validation is not None and not held_out and team.leads:
                raise FewstepError("There are no validation tasks. A generator can be used once only: pass a list.")

        def validate() -> Score:
            return score_share(team, self.learner, held_out, validation_steps, fast=self._fast).summary()

        return self._fit(iterations, None if validation is None else validate, validate_every, out, callback)

    def _saved(self) -> Saved:
        state = {"tasks": self._feed.state_dict(), "engine": self._engine.state_dict()}
        return {"optimizer": self._optimizer.state_dict()}, state

    def _restore(self, saved: Checkpoint) -> None:
        self._engine.load_state_dict(saved.state["engine"])
        saved.load_into(self.learner)
        self._optimizer.load_state_dict(saved.tensors["optimizer"])
        self._feed.load_state_dict(saved.state["tasks"])


def usable_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each backend has its own way to be absent
        cause = str(error).strip().splitlines()[0][:120]
        raise FewstepError(f"The device {str(name)!r} cannot be used ({cause}). Use 'cpu', or one you have.") from None
    return device
