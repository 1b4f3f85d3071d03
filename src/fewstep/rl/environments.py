"""The built-in tasks as Gymnasium environments, one episode each. Importing this module registers them.

Training steps them in batches, without these classes. Tests check that both forms give the same results.
"""

import math
from typing import Any

import numpy as np

from fewstep.errors import missing_extra
from fewstep.rl import cheetah, navigation
from fewstep.rl.simulator import Array, Simulator

with missing_extra("rl", "fewstep.rl.environments"):
    import gymnasium
    from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

__all__: list[str] = []

_Step = tuple[Array, Any, bool, bool, dict[str, Any]]


class _WithTasks:
    _family: Simulator
    task: Any

    def sample_task(self, generator: np.random.Generator) -> Any:
        return self._family.sample_task(generator)

    def set_task(self, task: Any) -> None:
        self.task = self._family.checked(task)


class Navigation(_WithTasks, gymnasium.Env[Array, Array]):
    def __init__(self, reward: navigation.Reward = "squared") -> None:
        self._family, self._squared = navigation.Navigation(reward), reward == "squared"
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = gymnasium.spaces.Box(-navigation.STRIDE, navigation.STRIDE, (2,), np.float32)
        self.set_task([0.5, 0.5])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._position = np.zeros(2)
        return self._position, {}

    def step(self, action: Array) -> _Step:
        self._position = self._position + np.clip(action, -navigation.STRIDE, navigation.STRIDE)
        distance = math.dist(self._position, self.task)
        return self._position, -(distance**2 if self._squared else distance), distance < navigation.NEAR, False, {}


class Cheetah(_WithTasks, HalfCheetahEnv):
    _family: cheetah.Cheetah

    def __init__(self, velocity: bool, frame_skip: int = 1, render_mode: str | None = None) -> None:
        self._family = (cheetah.CheetahVelocity if velocity else cheetah.CheetahDirection)(frame_skip)
        super().__init__(frame_skip=frame_skip, render_mode=render_mode)
        gymnasium.utils.EzPickle.__init__(self, velocity, frame_skip, render_mode)
        self.set_task(1)

    def step(self, action: Array) -> _Step:
        action = np.clip(action, -1, 1).astype(float)
        observation, _, terminated, truncated, info = super().step(action)
        reward = self._family.progress(info["x_velocity"], self.task) - cheetah.CONTROL_COST * action @ action
        return observation, reward, terminated, truncated, {name: info[name] for name in ("x_position", "x_velocity")}


gymnasium.register("fewstep/Navigation-v0", f"{__name__}:Navigation", max_episode_steps=navigation.Navigation.horizon)
for _name in ("Direction", "Velocity"):
    gymnasium.register(
        f"fewstep/Cheetah{_name}-v0",
        f"{__name__}:Cheetah",
        max_episode_steps=cheetah.Cheetah.horizon,
        kwargs={"velocity": _name == "Velocity"},
    )
