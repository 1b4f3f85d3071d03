"""Gymnasium's half-cheetah, with MuJoCo stepping all episodes in one call, on threads."""

import abc
import importlib.resources
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch

from fewstep.errors import FewstepError, check_count, missing_extra
from fewstep.models.actions import Continuous, Spaces
from fewstep.rl.simulator import Array, Outcome, Simulator, finite_numbers

CONTROL_COST = 0.05
RESET_NOISE = 0.1
JOINTS = 9
VELOCITY = JOINTS - 1  # the index of the torso's forward velocity in an observation


class Cheetah(Simulator):
    """A state is the time, then the joints' positions and velocities. An observation leaves out the time and x."""

    spaces = Spaces(2 * JOINTS - 1, Continuous((6,), (-1.0,) * 6, (1.0,) * 6))
    horizon = 200

    def __init__(self, frame_skip: int = 1) -> None:
        check_count("frame_skip", frame_skip)
        self.frame_skip = int(frame_skip)
        self._model = _model()

    @property
    def seconds(self) -> float:
        """The duration of one time step."""
        return self.frame_skip * self._model.opt.timestep

    @abc.abstractmethod
    def progress(self, velocity: Any, task: Any) -> Any:
        """Return the reward before the control cost."""

    def reset(self, tasks: Sequence[Any], seeds: Array) -> Array:
        import mujoco.rollout

        self._tasks = np.array(tasks)[:, None]
        self._states = np.array([[self._start(seed) for seed in own] for own in seeds.tolist()])
        threads = torch.get_num_threads()
        # The pool is made anew each time, since its threads would not survive a fork.
        self._pool = mujoco.rollout.Rollout(nthread=threads if threads > 1 else 0)
        self._workspaces = [mujoco.MjData(self._model) for _ in range(threads)]
        return self._states[..., 2:]

    def _start(self, seed: int) -> Array:
        generator = np.random.default_rng(seed)
        positions = self._model.qpos0 + generator.uniform(-RESET_NOISE, RESET_NOISE, JOINTS)
        return np.concatenate([[0.0], positions, RESET_NOISE * generator.standard_normal(JOINTS)])

    def step(self, actions: Array, running: Array) -> Outcome:
        before, count = self._states, running.size
        controls = actions.reshape(count, 1, -1).astype(float).repeat(self.frame_skip, 1)
        frames = np.empty((count, self.frame_skip, before.shape[-1]))
        models, starts = [self._model] * count, before.reshape(count, -1)
        self._pool.rollout(
            models, self._workspaces, starts, controls, nstep=self.frame_skip, state=frames, skip_checks=True
        )
        self._states = np.ascontiguousarray(frames[:, -1]).reshape(before.shape)
        velocity = (self._states[..., 1] - before[..., 1]) / self.seconds
        rewards = self.progress(velocity, self._tasks) - CONTROL_COST * np.square(actions, dtype=float).sum(-1)
        return Outcome(self._states[..., 2:], rewards)

    def close(self) -> None:
        vars(self).pop("_pool", None)


class CheetahDirection(Cheetah):
    """Run forward (1) or backward (−1), as fast as possible."""

    def sample_task(self, generator: np.random.Generator) -> float:
        return float(generator.choice([-1, 1]))

    def checked(self, task: Any) -> float:
        expected = "1 or forward, or -1 or backward"
        named = {"forward": 1, "backward": -1}.get(task.lower().removesuffix("s"), task) if type(task) is str else task
        if abs(direction := float(finite_numbers(named, (), expected))) != 1:
            raise FewstepError(f"The task must be {expected}, not {task!r}.")
        return direction

    def progress(self, velocity: Any, task: Any) -> Any:
        return task * velocity


class CheetahVelocity(Cheetah):
    """Keep to a velocity from 0 to 2 m/s."""

    def sample_task(self, generator: np.random.Generator) -> float:
        return float(generator.uniform(0, 2))

    def checked(self, task: Any) -> float:
        return float(finite_numbers(task, (), "a velocity in m/s, such as 1.5"))

    def progress(self, velocity: Any, task: Any) -> Any:
        return -abs(velocity - task)


def _model() -> Any:
    with missing_extra("rl", "The cheetah"):
        import mujoco

        file = importlib.resources.files("gymnasium") / "envs" / "mujoco" / "assets" / "half_cheetah.xml"
    description = ElementTree.fromstring(file.read_bytes())
    # MuJoCo 4 deprecates this attribute, in a log file that it leaves in the working folder.
    masses = [compiler.attrib.pop("settotalmass", None) for compiler in description.iter("compiler")]
    model = mujoco.MjModel.from_xml_string(ElementTree.tostring(description, "unicode"))
    for mass in filter(None, masses):
        mujoco.mj_setTotalmass(model, float(mass))
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return model
