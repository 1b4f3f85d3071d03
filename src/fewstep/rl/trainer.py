"""The outer loop of meta-reinforcement learning."""

import dataclasses
import logging
import os
from collections.abc import Callable
from typing import Any

import torch

from fewstep.engine.engine import EngineChoice
from fewstep.errors import DivergenceError, check_count
from fewstep.learners.maml import MAML
from fewstep.rl import trpo
from fewstep.rl.advantages import Experience
from fewstep.rl.evaluation import returns, scored
from fewstep.rl.inner import Agent
from fewstep.rl.objective import Objective
from fewstep.rl.tasks import Tasks
from fewstep.training.checkpoints import Checkpoint
from fewstep.training.distributed.joining import align, join
from fewstep.training.distributed.team import ALONE
from fewstep.training.evaluation import Score
from fewstep.training.loop import Loop, Saved

log = logging.getLogger("fewstep")

_RECORDED_AS = {"loss": "ratio_loss", "log_loss": "loss"}  # the inner losses' names in a checkpoint


class Trainer(Loop):
    """Meta-train a policy with TRPO, so that a few policy-gradient steps adapt it to a new task.

    Args:
        learner: a `fewstep.MAML` around `tasks.network()`. It is trained in place.
        tasks: where to train and validate.
        batch_size: tasks per outer update.
        max_kl: the limit on the mean KL divergence between the adapted policies before and after an update.
        cg_steps: conjugate-gradient steps towards the natural gradient.
        damping: is added to the diagonal of the KL's Hessian.
        backtracks: how often an update may be shortened, before it is given up.
        backtrack_factor: what each of those multiplies it by.
        curvature_tasks: how many of the batch's tasks give the Hessian; 0 for all. The limit is checked on all.
        preconditioner_lr: Adam's rate for the preconditioner. With None it is part of the natural gradient.
        seed: for the training tasks and their episodes.
        engine: "auto" builds kernels for the network, and says so if it cannot. "compiled" and "plain" insist.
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
        self._agent = Agent(learner, tasks, engine)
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
        settings = tasks._settings() | dataclasses.asdict(outer) | learner._settings()
        settings |= {"seed": int(seed), "loss": _RECORDED_AS.get(learner.loss.__name__, learner.loss.__name__)}
        super().__init__(learner, join() if distributed else ALONE, settings)
        self._batch_size, self._seed = int(batch_size), int(seed)
        self._trpo = trpo.TRPO(self._agent.path, outer, self._team)
        align(self._team, learner)

    @property
    def engine(self) -> str:
        """The path taken, "compiled" or "plain"."""
        return self._agent.path.name

    def step(self) -> float:
        """Make one outer update, and return the batch's mean return after adapting.

        Raises:
            FewstepError: the environment failed, or training diverged. The learner is left as it was.
        """
        try:
            with self._team.telling():
                objectives, (before, after) = self._gather()
                self._noted = {"return_before": before} | self._trpo.step(objectives)
        except DivergenceError as error:
            raise DivergenceError(
                f"Training diverged at iteration {self._iteration + 1}: {error}. "
                "Lower the inner rate, or divide large observations by a fixed number."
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
        steps = self._agent.learner.steps if validation_steps is None else validation_steps
        check_count("validation_episodes", validation_episodes)
        check_count("validation_steps", steps, minimum=0)

        def validate() -> Score:
            return scored(returns(self._agent, "val", validation_episodes, steps, self._team)[-1]).summary()

        return self._fit(iterations, validate, validate_every, out, callback)

    def _gather(self) -> tuple[dict[int, Objective], list[float]]:
        """This process's tasks by their place in the batch, and the whole batch's mean return before and after."""
        # Dealt in turn, so that those which give the curvature are shared out too.
        places, first = range(self._team.rank, self._batch_size, self._team.size), self._iteration * self._batch_size
        drawn = [self._agent.tasks._draw("train", first + place, self._seed) for place in places]
        stored: list[list[Experience]] = []
        totals = [0.0]
        if drawn:
            totals.clear()
            for stage in self._agent.walk(drawn, self._agent.learner.steps):
                stored.append(stage.experiences)
                totals.append(stage.rollouts.returns.sum())
        (ends,) = self._team.total([torch.tensor([totals[0], totals[-1]], dtype=torch.float64)])
        objectives = [Objective(self._agent.path, own) for own in zip(*stored, strict=True)]
        return dict(zip(places, objectives, strict=True)), (ends / self._batch_size).tolist()

    def _resume(self, saved: Checkpoint) -> None:
        network, papers = self._agent.path.network, _RECORDED_AS["log_loss"]
        if saved.state["settings"].get("loss", papers) == papers and self.learner.loss == network.loss:
            log.info("%s was trained with the network's log_loss, and keeps it.", saved.path.parent)
            self.learner.loss, self._settings = network.log_loss, {**self._settings, "loss": papers}
        super()._resume(saved)

    def _saved(self) -> Saved:
        return {"optimizer": self._trpo.state}, {}

    def _restore(self, saved: Checkpoint) -> None:
        saved.load_into(self.learner)
        self._trpo.state = saved.tensors["optimizer"]
