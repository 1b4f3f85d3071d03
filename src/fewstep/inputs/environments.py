"""Environments of reinforcement learning. `experiments.reinforcement` makes their tasks and trains on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from fewstep.data.stream import SPLITS, Split
from fewstep.errors import FewstepError, option
from fewstep.inputs.format import InputFormat
from fewstep.inputs.kind import InputKind, Layout, Problem
from fewstep.inputs.options import DataSettings, TaskSettings
from fewstep.models.actions import Spaces
from fewstep.models.policy_network import PolicyNetwork
from fewstep.settings import setting, settings_of


@dataclass(frozen=True, kw_only=True)
class EnvironmentSettings:
    """Reinforcement learning"""

    env: str = setting("", "your own Gymnasium environment, as FILE.py:NAME or MODULE:NAME")
    rollouts: int = setting(20, "episodes that a policy runs in a task before each adaptation step", 1, 10_000)
    horizon: int = setting(0, "the time steps after which an episode ends; 0 for the environment's limit", 0, 10**6)
    reward: Literal["squared", "distance"] = setting("squared", "navigation: minus the squared or the plain distance")
    frame_skip: int = setting(1, "the cheetah: physics steps of 0.01 s in a time step", 1, 100)
    discount: float = setting(0.99, "the discount γ", 0, 1)
    gae_lambda: float = setting(1.0, "λ of generalised advantage estimation", 0, 1)
    inner_loss: Literal["log", "ratio"] = setting("ratio", "the inner loss: A·π/π₀, or the papers' A·log π")


@dataclass(frozen=True, kw_only=True)
class Environments(InputKind, EnvironmentSettings):
    datasets: ClassVar[Mapping[str, str]] = {
        "navigation": "navigation",
        "cheetah-direction": "the cheetah's direction",
        "cheetah-velocity": "the cheetah's velocity",
        "environment": "environment",
    }
    preparation_key = "spaces"
    reinforcement = True

    def __post_init__(self) -> None:
        if self.backbone != "mlp" or self.init or self.data:
            raise FewstepError(
                f"A policy is an MLP that starts afresh. Leave out {option('backbone')}, {option('init')} and "
                f"{option('data')}."
            )
        if self.env and self.dataset != "environment":
            raise FewstepError(
                f"These tasks are {self.dataset}, which is built in. Leave out {option('env')}, or the recipe."
            )

    @classmethod
    def recognize(cls, data: Any, settings: Mapping[str, Any]) -> str | None:
        return "environment" if settings.get("env") else None

    @property
    def title(self) -> str:
        return self.env.rpartition(":")[2] or super().title

    @property
    def episode_ways(self) -> None:
        return None

    @property
    def own_setting(self) -> str:
        """The setting that only this environment has."""
        return {"environment": "env", "navigation": "reward"}.get(self.dataset, "frame_skip")

    def task_record(self) -> dict[str, Any]:
        return dict.fromkeys(super().task_record()) | {"rollouts": self.rollouts}

    def describe_test(self, episodes: int, groups: int | None) -> str:
        return f"{episodes:,} new tasks, with {self.rollouts} episodes to learn from before each step"

    def unused_settings(self, classical: bool) -> set[str]:
        unused = {*settings_of(DataSettings), *settings_of(TaskSettings), "backbone", "init", "blocks"}
        return (unused | {"env", "reward", "frame_skip"}) - {"dataset", self.own_setting}

    def open(self, layout: Layout | None = None, splits: Sequence[Split] = SPLITS) -> tuple[None, Layout]:
        return None, layout or Layout()

    def problem(self, layout: Layout) -> Problem:
        """The matrices between hidden layers are preconditioned."""
        network = PolicyNetwork(layout.preparation, self.width, self.depth)
        loss = network.ratio_loss if self.inner_loss == "ratio" else network.log_loss
        return Problem(lambda _: network, loss, 0, 0, [f"body.{2 * layer}.weight" for layer in range(1, self.depth)])

    def read_preparation(self, record: Any) -> Spaces:
        return Spaces.from_record(record)

    def input_format(self, layout: Layout) -> InputFormat:
        raise FewstepError("A policy adapts to a task, and not to labelled examples.")
