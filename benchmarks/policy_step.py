"""The parts of an iteration of reinforcement learning, at the paper's size: 40 tasks of 20 episodes.

    python benchmarks/policy_step.py [--parts navigation cheetah update]

Rivals take turns within each round, and a ratio is the median of the rounds' own, with their range.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable, Mapping

import gymnasium
import mujoco
import numpy as np
import torch
from machine import describe

import fewstep
import fewstep.rl.environments
from fewstep import rl
from fewstep.engine.allocator import keep_freed_memory
from fewstep.rl.inner import Agent

TASKS, ROLLOUTS = 40, 20


def race(candidates: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Each one's time, and how many times as long it takes as the first."""
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds + 1):
        for name, work in candidates.items():
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
    first = next(iter(seconds.values()))[1:]
    for name, (_, *own) in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(own, first, strict=True)]
        spread = f"{statistics.median(ratios):.1f}× ({min(ratios):.1f}–{max(ratios):.1f})"
        print(f"  {name:58} {statistics.median(own):7.3f} s  {spread}", flush=True)


def learner_for(tasks: rl.Tasks) -> fewstep.MAML:
    torch.manual_seed(0)
    network = tasks.network()
    return fewstep.MAML(network, network.log_loss, 1, 0.1, preconditioner=fewstep.GAP(), preconditioned="body.2.weight")


def rollouts(name: str, gymnasium_id: str, rounds: int) -> None:
    make = functools.partial(gymnasium.make, gymnasium_id)
    tasks, single = rl.Tasks(name, rollouts=ROLLOUTS), make()
    learner, drawn = learner_for(tasks), [tasks.sample("train", index) for index in range(TASKS)]
    batched, copies = (Agent(learner, each, "plain") for each in (tasks, rl.Tasks(make, rollouts=ROLLOUTS)))
    weights = [batched.path.start()] * TASKS
    actions = batched.roll_out(drawn, weights, 0).actions

    @torch.no_grad()
    def textbook() -> None:
        for task in drawn:
            single.unwrapped.set_task(task.value)
            for _ in range(ROLLOUTS):
                (observation, _), over = single.reset(), False
                while not over:
                    mean, log_std = learner.model(torch.tensor(observation, dtype=torch.float32)[None])[0].chunk(2)
                    observation, _, terminated, truncated, _ = single.step(torch.normal(mean, log_std.exp()).numpy())
                    over = terminated or truncated

    def replay() -> None:
        for task, rollout in np.ndindex(TASKS, ROLLOUTS):
            single.unwrapped.set_task(drawn[task].value)
            single.reset()
            for action in actions[:, task, rollout]:
                single.step(action)

    print(f"Rollouts of {name}, {actions[..., 0].size:,} time steps")
    candidates = {
        "batched": lambda: batched.roll_out(drawn, weights, 0),
        "Gymnasium one by one, and the policy likewise": textbook,
        "Gymnasium one by one, under the batched policy": lambda: copies.roll_out(drawn, weights, 0),
        "Gymnasium one by one, on stored actions with no policy": replay,
    }
    race(candidates, rounds)


def update(rounds: int) -> None:
    tasks = rl.Tasks("navigation", rollouts=ROLLOUTS)
    learner = learner_for(tasks)
    rl.Trainer(learner, tasks, 10).fit(20, validation_episodes=2)  # past the first, easy updates
    gains: dict[str, list[float]] = {}

    def stepper(name: str, **options: object) -> Callable[[], None]:
        own = copy.deepcopy(learner)
        trainer = rl.Trainer(own, tasks, TASKS, preconditioner_lr=1e-4, **options)
        measured = trainer._trpo.measured  # noqa: SLF001

        def noting(objectives: object) -> list[float]:
            gains[name][-1], kl = measured(objectives)
            return [gains[name][-1], kl]

        def step() -> None:
            own.load_state_dict(learner.state_dict())  # so that all take the same step, on the same episodes
            gains.setdefault(name, []).append(0.0)
            trainer.step()

        trainer._trpo.measured = noting  # noqa: SLF001
        return step

    print("An iteration of GAP on navigation")
    ways = {
        "compiled, the Hessian from 10 tasks": {"engine": "compiled", "curvature_tasks": 10},
        "compiled, the Hessian from all 40": {"engine": "compiled"},
        "plain, the Hessian from 10 tasks": {"engine": "plain", "curvature_tasks": 10},
        "plain, the Hessian from all 40": {"engine": "plain"},
    }
    race({name: stepper(name, **options) for name, options in ways.items()}, rounds)
    for name, own in gains.items():
        print(f"  {name:58} raises the surrogate by {statistics.mean(own):.4f}")


def main() -> None:
    parts = {
        "navigation": lambda: rollouts("navigation", "fewstep/Navigation-v0", 5),
        "cheetah": lambda: rollouts("cheetah-direction", "fewstep/CheetahDirection-v0", 1),
        "update": lambda: update(3),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    keep_freed_memory()
    mujoco.set_mju_user_warning(lambda _: None)  # each copy of Gymnasium's cheetah gives the same deprecation
    print(f"{describe()}, {torch.get_num_threads()} threads")
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
