"""The outer loop of supervised meta-learning."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch

from fewstep import randomness
from fewstep.data.episode import Episode, checked
from fewstep.data.placing import drawn_on
from fewstep.data.stream import TaskStream
from fewstep.data.transfer import upload
from fewstep.devices import WITHOUT_FLOAT64, exact_cudnn
from fewstep.engine.engine import Engine, EngineChoice
from fewstep.engine.precision import Precision
from fewstep.errors import DivergenceError, FewstepError, check_count
from fewstep.learners.base import Learner, Optimizer
from fewstep.learners.batch import Batch
from fewstep.learners.functional import tensors_of
from fewstep.training import identity
from fewstep.training.checkpoints import Checkpoint
from fewstep.training.distributed.joining import align, claim_gpu, join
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
        clip: the largest norm of the whole meta-gradient, or None for no clipping. By default 10, and None for Reptile.
        schedule: maps the number of finished iterations to a factor on both rates.
        engine: "auto" compiles where that is faster, and says so once if it cannot. "compiled" and "plain" insist.
        chunk_size: the most tasks to compute at once. By default, as many as pay off and fit in memory.
        device: where to move the learner. Episodes follow it.
        distributed: share the work among torchrun's processes, each of which makes the same calls.
    """

    checks_identity = True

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
        clip: float | Literal["auto"] | None = "auto",
        schedule: Schedule | None = None,
        engine: EngineChoice = "auto",
        chunk_size: int | None = None,
        device: torch.device | str | None = None,
        distributed: bool = False,
    ) -> None:
        if not isinstance(learner, Learner):
            raise FewstepError(f"Trainer takes a learner, not a {type(learner).__name__}. Use fewstep.MAML(model).")
        check_count("batch_size", batch_size)
        if isinstance(tasks, TaskStream) and tasks.labels_are_global != learner.labels_are_global:
            raise FewstepError(
                "Classical training takes ImageSet.batches, in which a label always names the same class. "
                "The other learners take tasks, in which labels are drawn afresh."
            )
        optimizer = optimizer or learner.default_optimizer[0]
        if lr is None:
            lr = (
                learner.default_optimizer[1]
                if optimizer == learner.default_optimizer[0]
                else Learner.default_optimizer[1]
            )
        rates = lr, lr if preconditioner_lr is None else preconditioner_lr
        outer = OuterSettings(
            optimizer, *rates, learner.default_clip if clip == "auto" else clip, momentum, weight_decay
        )
        team = join() if distributed else ALONE
        with team.together():
            claim_gpu(team, device)
            learner = learner if device is None else _moved(learner, usable_device(device))
        self._optimizer = OuterOptimizer(learner, outer)
        self._engine = Engine(learner, engine, chunk_size, precision)
        self._fast = engine != "plain"
        self._batch_size = int(batch_size)
        self._schedule = schedule
        self._clips_by_default = clip == "auto"
        self._followed = 0  # the engine's count of changes when the optimiser last looked at the learner
        self._buffers: list[torch.Tensor] = []
        self._tasks = tasks
        self._identity: dict[str, identity.Numbers] = {}  # from when it was first saved: a loss may be annealed since
        self._probe: identity.LossProbe | None = None
        self._resumed_loss: identity.Numbers | None = None  # as the checkpoint had it, until the next update
        self._validation: dict[str, identity.Numbers] = {}
        self._sharing = Sharing(team, learner, self._engine, self._batch_size) if team.size > 1 else None
        settings = {"batch_size": self._batch_size, **dataclasses.asdict(outer), **learner.resume_settings()}
        super().__init__(learner, team, settings)
        self._feed = self._new_feed()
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
        if self._device.type == "cpu" and self._engine.path == "compiled":  # so short that cuDNN's switches would show
            return self._step()
        with exact_cudnn():
            return self._step()

    def _step(self) -> float:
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
        self.learner.on_update_start(self._iteration)
        seed = torch.initial_seed()
        streams = [randomness.Stream(self._device, seed, self._iteration, task) for task in places]
        results: Iterable[Sequence[torch.Tensor]] = ()
        if self._sharing is None:
            results = self._engine.results(episodes, Batch(len(episodes), streams))  # which computes nothing yet
        if self._sharing is not None or self._followed != self._engine.changes:
            self._optimizer.follow(may_change=self._sharing is None)
            self._followed, self._buffers = self._engine.changes, list(self.learner.buffers())
        before = [buffer.clone() for buffer in self._buffers]
        try:
            if self._sharing is not None:
                results = self._sharing.results(episodes, streams)
            loss = self._optimizer.step(results, self._batch_size, factor)
        except DivergenceError as error:
            for buffer, old in zip(self._buffers, before, strict=True):
                buffer.detach().copy_(old)
            if not self._team.anyone(not all(tensor.isfinite().all() for episode in episodes for tensor in episode)):
                advice = "Lower the inner or the outer rate, or clip the meta-gradient."
            else:
                advice = "An episode of this batch holds NaN or infinity: mend the data."
            raise DivergenceError(f"Training diverged at iteration {self._iteration + 1}: {error}. {advice}") from None
        self._iteration, self._resumed_loss = self._iteration + 1, None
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
            self._validation = {}
            if validation is not None and self.checks_identity and team.anyone(out is not None):
                parts = team.gather(identity.of_tasks(map(checked, held_out), itertools.count(team.rank, team.size)))
                steps = getattr(self.learner, "steps", None) if validation_steps is None else validation_steps
                self._validation = {"validation": [steps, *map(sum, zip(*parts, strict=True))]}

        def validate() -> Score:
            return score_share(team, self.learner, held_out, validation_steps, fast=self._fast).summary()

        return self._fit(iterations, None if validation is None else validate, validate_every, out, callback)

    def _new_feed(self) -> Feed:
        on_cpu = self._device.type == "cpu"
        return Feed(self._tasks if on_cpu else drawn_on(self._device, self._tasks), self.learner.as_episode)

    def _identified(self) -> dict[str, identity.Numbers]:
        if self.checks_identity and "loss" not in self._identity:
            # A stream's pixels round differently when they are augmented on a card.
            feed = Feed(self._tasks, self.learner.as_episode) if isinstance(self._tasks, TaskStream) else self._feed
            self._probe = identity.LossProbe(self.learner, feed.first().to(self._device))
            self._identity |= {
                "loss": self._probe.numbers(),
                "schedule": identity.of_schedule(self._schedule),
                "tasks": feed.identity(),
            }
        self._identity |= self._validation
        return self._identity

    def _saved(self) -> Saved:
        state = {"identity": self._identified(), "tasks": self._feed.state_dict(), "engine": self._engine.state_dict()}
        latest = self._probe and (self._resumed_loss or self._probe.numbers())
        return {"optimizer": self._optimizer.state_dict()}, {**state, "latest_loss": latest}

    def _before_going_on(self, repeat_callback: Callable[[], object]) -> None:
        """A loss that was annealed is back at its start, unless its state is in buffers or the callback sets it."""
        if (wanted := self._resumed_loss) is None or self._probe is None:
            return
        if not identity.agree(wanted, self._probe.numbers(), identity.LOSS_TOLERANCE):
            repeat_callback()
        if not identity.agree(wanted, self._probe.numbers(), identity.LOSS_TOLERANCE):
            raise FewstepError(
                f"By iteration {self._iteration} the checkpoint's loss had changed, and this one differs from it. "
                "Have the callback set it from the iteration, or keep what changes in a buffer of the loss."
            )

    def _resume(self, saved: Checkpoint) -> None:
        if self._clips_by_default and self._iteration == 0:  # a run keeps the default that it began with
            clip = saved.state["settings"].get("clip", self._settings["clip"])
            self._settings = {**self._settings, "clip": clip}
            self._optimizer.settings = dataclasses.replace(self._optimizer.settings, clip=clip)
        identity.check_same(saved.path.parent, saved.state.get("identity", {}), self._validation)
        super()._resume(saved)

    def _restore(self, saved: Checkpoint) -> None:
        recorded = saved.state.get("identity", {})
        try:
            self._feed.load_state_dict(saved.state["tasks"])
            identity.check_same(saved.path.parent, recorded, self._identified())
        except FewstepError:
            self._feed, self._identity = self._new_feed(), {}
            raise
        self._identity |= recorded
        self._resumed_loss = saved.state.get("latest_loss")
        self._engine.load_state_dict(saved.state["engine"])
        saved.load_into(self.learner)
        self._optimizer.follow(may_change=True)
        self._optimizer.load_state_dict(saved.tensors["optimizer"])


def _moved(learner: Learner, device: torch.device) -> Learner:
    if device.type in WITHOUT_FLOAT64 and any(t.dtype == torch.float64 for t in tensors_of(learner).values()):
        raise FewstepError(f"The device {device} has no float64. Call model.float(), or use another device.")
    return learner.to(device)


def usable_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each backend has its own way to be absent
        cause = str(error).strip().splitlines()[0][:120]
        raise FewstepError(f"The device {str(name)!r} cannot be used ({cause}). Use 'cpu', or one you have.") from None
    return device
