"""Small environments and learners for the tests of reinforcement learning."""

import os
import signal

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import fewstep
from fewstep import rl

PRECONDITIONERS = {
    "maml": lambda: {},
    "gap": lambda: {"preconditioner": fewstep.GAP(tau=1e-9), "preconditioned": "body.2.weight"},
    "approx-gap": lambda: {"preconditioner": fewstep.ApproximateGAP()},
    "cavia": lambda: {"preconditioner": fewstep.CAVIA(3), "adapted": "body.0.bias"},
    "modgrad": lambda: {"preconditioner": fewstep.ModGrad(3), "preconditioned": "body.2.weight"},
}


class Doors(gymnasium.Env):
    """One of three doors pays. Door 6 also ends the episode, and any other is cut short after four time steps."""

    observation_space = spaces.Dict({"time": spaces.Discrete(5), "noise": spaces.Box(-1, 1, (1, 2))})
    action_space = spaces.Discrete(3, start=4)

    def sample_task(self, generator):
        return {"door": int(generator.integers(4, 7))}

    def set_task(self, task):
        self.door = task["door"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.over = 0, False
        return self.seen(), {}

    def seen(self):
        return {"time": self.time, "noise": self.np_random.uniform(-1, 1, (1, 2)).astype(np.float32)}

    def step(self, action):
        assert not self.over and self.action_space.contains(action)
        self.time += 1
        self.over = action == 6 or self.time == 4
        return self.seen(), float(action == self.door), action == 6, self.time == 4, {}


class Echo(gymnasium.Env):
    """Takes any kind of action, and insists that it is in its space."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, actions):
        self.action_space = actions

    def sample_task(self, generator):
        return generator.normal()

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        return np.ones(1), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return np.ones(1), self.task * np.sum(action), False, False, {}


def doors():
    return gymnasium.wrappers.TimeLimit(Doors(), 6)


class Faulty(gymnasium.Wrapper):
    """Doors, until WORLD_FAULT names what goes wrong once enough tasks have been drawn."""

    drawn = 0

    def __init__(self):
        super().__init__(doors())

    def sample_task(self, generator):
        Faulty.drawn += 1
        return self.unwrapped.sample_task(generator)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        fault, _, after = os.environ.get("WORLD_FAULT", "").partition(" ")
        if fault and Faulty.drawn > int(after):
            if fault == "raise":
                raise RuntimeError("the motor burned out")
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "old":
                return observation, reward, False, {}
            observation["noise"][0, 0] = {"observation": np.nan}.get(fault, 0)
            reward = {"reward": np.nan, "infinite": np.inf}.get(fault, reward)
        return observation, reward, *rest


class Gauge(gymnasium.Env):
    """A point on a line that must reach a goal. It is observed far from 0, beside noise of a very small size."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-9, 9, (1,))

    def sample_task(self, generator):
        return generator.uniform(-2, 2)

    def set_task(self, task):
        self.goal = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal()
        return self.seen(), {}

    def seen(self):
        return np.array([5000 + 100 * self.position, 0.01 * self.np_random.normal()])

    def step(self, action):
        self.position += 0.2 * float(action[0])
        return self.seen(), -abs(self.position - self.goal), False, False, {}


def normalized_gauge():
    return gymnasium.wrappers.TimeLimit(gymnasium.wrappers.NormalizeObservation(Gauge()), 4)


SHARED = (("doors", 3), ("navigation", 1), ("gauge", 3))  # kinds of task and batch sizes, for two processes


def small_tasks(kind="navigation"):
    if kind == "gauge":
        return rl.Tasks(normalized_gauge, rollouts=5)
    return rl.Tasks(doors, rollouts=6) if kind == "doors" else rl.Tasks(kind, rollouts=4, horizon=6)


def small_learner(tasks, method="gap", steps=1, seed=0, loss="log_loss", **options):
    """In float64, and off its start, where ReLUs sit on their kinks and GAP is MAML."""
    torch.manual_seed(seed)
    network = tasks.network(width=6)
    learner = fewstep.MAML(network, getattr(network, loss), steps, 0.1, **PRECONDITIONERS[method](), **options).double()
    for weight in learner.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return learner


def trained(tasks, distributed=False, batch_size=3, out=None):
    learner = small_learner(tasks)
    trainer = rl.Trainer(learner, tasks, batch_size, cg_steps=3, curvature_tasks=2, distributed=distributed)
    rows = trainer.fit(2, validation_episodes=3, out=out)
    score = rl.evaluate(learner, tasks, episodes=5, distributed=distributed)
    weights = {name: weight.tolist() for name, weight in learner.state_dict().items()}
    return {"weights": weights, "returns": [rows[0]["return"], rows[-1]["validation"]["mean"], score.mean]}
