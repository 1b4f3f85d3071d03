"""The outer loop of meta-reinforcement learning."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fewstep.engine.engine import EngineChoice
from fewstep.errors import DivergenceError, FewstepError, check_count
from fewstep.learners.maml import MAML
from fewstep.models.policy_network import Actors, ObservationStatistics
from fewstep.rl import trpo
from fewstep.rl.advantages import Experience
from fewstep.rl.evaluation import returns, scored
from fewstep.rl.inner import Agent
from fewstep.rl.rollouts import Rollouts, roll_out
from fewstep.rl.tasks import Task, Tasks
from fewstep.rl.trpo import Objective
from fewstep.training.checkpoints import Checkpoint
from fewstep.training.distributed.process_group import SINGLE_PROCESS
from fewstep.training.distributed.startup import align, join
from fewstep.training.evaluation import Score
from fewstep.training.loop import Loop, Saved

log = logging.getLogger("fewstep")

# The inner losses' names in a checkpoint.
_RECORDED_AS = {
    "PolicyNetwork.loss": "ratio_loss",
    "PolicyNetwork.ratio_loss": "ratio_loss",
    "PolicyNetwork.log_loss": "loss",
}


class Trainer(Loop):
    """Meta-train a policy with TRPO, so that a few policy-gradient steps adapt it to a new task.

    For each task, an inner step runs new episodes and descends the learner's loss. Advantages come from GAE under a
    linear baseline, and are standardised within the task. TRPO then raises mean(A·π′/π) on the episodes after adapting:
    it proposes the natural gradient, and shortens it until that surrogate has risen and the mean KL is within `max_kl`.
    If no trial passes, nothing changes.

    Args:
        learner: a `fewstep.MAML` around `tasks.network()`. It is trained in place.
        tasks: the environment's tasks, for training and validation.
        batch_size: tasks per outer update.
        max_kl: the limit on the mean KL divergence between the adapted policies before and after an update.
        cg_steps: conjugate-gradient steps towards the natural gradient.
        damping: added to the diagonal of the KL's Hessian.
        backtracks: how many times an update may be shortened before it is abandoned.
        backtrack_factor: the factor that shortens it each time.
        curvature_tasks: how many of the batch's tasks give the Hessian; 0 for all. The limit is checked on all.
        preconditioner_lr: Adam's learning rate for the preconditioner. None makes it part of the natural gradient.
        seed: seeds the training tasks and their episodes.
        engine: "compiled" uses C++ kernels, and "plain" uses autograd. "auto" falls back to "plain" with a notice.
        distributed: share the tasks among torchrun's processes, each of which makes the same calls.
    """

    _objective = "return"

    def __init__(
        self,
        learner: MAML,
        tasks: Tasks,
        batch_size: int = 40,
        *,
        max_kl: float = 0.01,
        cg_steps: int = 10,
        damping: float = 1e-5,
        backtracks: int = 15,
        backtrack_factor: float = 0.8,
        curvature_tasks: int = 0,
        preconditioner_lr: float | None = 1e-3,
        seed: int = 0,
        engine: EngineChoice = "auto",
        distributed: bool = False,
    ) -> None:
        self.agent = Agent(learner, tasks, engine)
        check_count("seed", seed, minimum=0)
        outer = trpo.Settings(
            batch_size=batch_size,
            curvature_tasks=curvature_tasks,
            max_kl=max_kl,
            cg_steps=cg_steps,
            damping=damping,
            backtracks=backtracks,
            backtrack_factor=backtrack_factor,
            preconditioner_lr=preconditioner_lr,
        )
        settings = tasks.resume_settings() | dataclasses.asdict(outer) | learner.resume_settings()
        settings |= {"seed": int(seed), "loss": _RECORDED_AS.get(_name(learner.loss), _name(learner.loss))}
        super().__init__(learner, join() if distributed else SINGLE_PROCESS, settings)
        self._batch_size, self._seed = int(batch_size), int(seed)
        self._trpo = trpo.TRPO(self.agent, outer, self._processes)
        tasks.start_statistics(self.agent.path.network)
        align(self._processes, learner)

    @property
    def engine(self) -> str:
        """The engine in use: "compiled" or "plain"."""
        return self.agent.path.name

    def step(self) -> float:
        """Make one outer update, and return the batch's mean return after adapting.

        Raises:
            FewstepError: the environment failed, or training diverged. The learner is left as it was.
        """
        try:
            with self._processes.sharing_errors():
                self.agent.refresh()
                self._trpo.check_parameters()
                if (statistics := self._running_statistics()) is not None and not statistics.count:
                    self._observe(statistics, self._sums_under_random_actions(statistics))
                objectives, (before, after), sums = self._gather()
                self._noted = {"return_before": before} | self._trpo.step(objectives)
                if statistics is not None:  # between updates, since TRPO's trials must see the same policy
                    self._observe(statistics, sums)
        except DivergenceError as error:
            raise DivergenceError(
                f"Training diverged at iteration {self._iteration + 1}: {error}. "
                "Lower the inner learning rate, or divide large observations by a fixed number."
            ) from None
        self._iteration += 1
        return after

    def fit(
        self,
        iterations: int,
        *,
        validate_every: int = 25,
        validation_episodes: int = 40,
        validation_steps: int | None = None,
        out: str | os.PathLike[str] | None = None,
        callback: Callable[[int, float, Score | None], object] | None = None,
    ) -> list[dict[str, Any]]:
        """Train until `iterations` updates have been made in all, and return the rows of metrics.jsonl.

        Args:
            iterations: the total, those of an earlier call or a resumed checkpoint included.
            validate_every: iterations between validations. There is also one at the end.
            validation_episodes: tasks in each, the same every time.
            validation_steps: adaptation steps in validation. By default as many as in training.
            out: a folder for the latest and the best checkpoint. If it holds one, training resumes from there.
            callback: called after each update with the iteration, its return, and the score if it was validated.
        """
        steps = self.agent.learner.steps if validation_steps is None else validation_steps
        check_count("validation_episodes", validation_episodes)
        check_count("validation_steps", steps, minimum=0)

        def validate() -> Score:
            return scored(returns(self.agent, "val", validation_episodes, steps, self._processes)[-1]).summary()

        return self._fit(iterations, validate, validate_every, out, callback)

    def _own_tasks(self) -> dict[int, Task]:
        """Return this process's tasks by batch index. Processes take turns, so the curvature tasks are shared too."""
        indices, first = (
            range(self._processes.rank, self._batch_size, self._processes.size),
            self._iteration * self._batch_size,
        )
        return {index: self.agent.tasks.sample("train", first + index, self._seed) for index in indices}

    def _gather(self) -> tuple[dict[int, Objective], list[float], list[Tensor]]:
        """Run this process's tasks.

        Returns:
            Their objectives by batch index, the whole batch's mean return before and after adapting, and this
            process's sums for the running statistics.
        """
        drawn, statistics = self._own_tasks(), self._running_statistics()
        stored: list[list[Experience]] = []
        sums = []
        totals = [0.0]
        if drawn:
            totals.clear()
            for stage in self.agent.walk(list(drawn.values()), self.agent.learner.steps):
                stored.append(stage.experiences)
                totals.append(stage.rollouts.returns.sum())
                if statistics is not None:
                    sums.append(_sums(statistics, stage.rollouts))
        (ends,) = self._processes.all_reduce([torch.tensor([totals[0], totals[-1]], dtype=torch.float64)])
        objectives = [Objective(self.agent.path, own) for own in zip(*stored, strict=True)]
        return dict(zip(drawn, objectives, strict=True)), (ends / self._batch_size).tolist(), sums

    def _running_statistics(self) -> ObservationStatistics | None:
        given = self.agent.tasks.simulator.statistics
        return self.agent.path.network.statistics if given is not None and given.updated else None

    def _sums_under_random_actions(self, statistics: ObservationStatistics) -> list[Tensor]:
        """Run random actions to start the statistics, so that the first update does not see raw observations."""
        tasks, drawn = self.agent.tasks, list(self._own_tasks().values())
        actors = Actors(lambda x: x.new_zeros(*x.shape[:2], tasks.simulator.spaces.actions.units), 1.0)
        return [_sums(statistics, roll_out(tasks, drawn, actors, statistics.mean.dtype, 0))] if drawn else []

    def _observe(self, statistics: ObservationStatistics, sums: Iterable[Tensor]) -> None:
        nothing = torch.zeros(3, len(statistics.mean), dtype=torch.float64)
        statistics.include(self._processes.all_reduce([sum(sums, nothing)])[0])

    def _resume(self, saved: Checkpoint) -> None:
        network, papers = self.agent.path.network, _RECORDED_AS["PolicyNetwork.log_loss"]
        if saved.state["settings"].get("loss", papers) == papers and _name(self.learner.loss) == "PolicyNetwork.loss":
            log.info("%s was trained with the network's log_loss, and keeps it.", saved.path.parent)
            self.learner.loss, self._settings = network.log_loss, {**self._settings, "loss": papers}
        if self.agent.tasks.differs_from(saved.state.get("environment")):
            raise FewstepError(
                f"{saved.path.parent} was trained on another environment: this one gives other episodes for the same "
                "seeds and actions. Give the same environment to resume, or choose another folder."
            )
        super()._resume(saved)

    def _saved(self) -> Saved:
        return {"optimizer": self._trpo.state}, {"environment": self.agent.tasks.simulator.signature}

    def _restore(self, saved: Checkpoint) -> None:
        saved.load_into(self.learner)
        self._trpo.state = saved.tensors["optimizer"]


def _name(loss: object) -> str:
    return getattr(loss, "__qualname__", type(loss).__name__)


def _sums(statistics: ObservationStatistics, rollouts: Rollouts) -> Tensor:
    return statistics.sums(torch.from_numpy(rollouts.observations[:-1][rollouts.running]))
