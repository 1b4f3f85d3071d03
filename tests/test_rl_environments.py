"""The built-in environments, a user's own, and rollouts in them."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from worlds import Doors, Echo, doors, small_learner, small_tasks

import fewstep.rl.environments
from fewstep import rl
from fewstep.models.policy_network import Actors
from fewstep.rl.cheetah import VELOCITY, CheetahDirection, CheetahVelocity
from fewstep.rl.inner import Agent
from fewstep.rl.navigation import Navigation
from fewstep.rl.rollouts import roll_out
from fewstep.rl.tasks import Task

IDS = {
    "navigation": "fewstep/Navigation-v0",
    "cheetah-direction": "fewstep/CheetahDirection-v0",
    "cheetah-velocity": "fewstep/CheetahVelocity-v0",
}


@pytest.fixture(autouse=True)
def away(tmp_path, monkeypatch):
    """Gymnasium's cheetah makes MuJoCo write a log."""
    monkeypatch.chdir(tmp_path)


def rolled(tasks, indices, steps=0):
    learner = small_learner(tasks)
    for weight in learner.model.head.parameters():  # so that it explores
        weight.data /= 100
    if learner.model.log_std is not None:  # and leaves the lattice of whole strides
        learner.model.log_std.data -= 2
    *_, stage = Agent(learner, tasks, "plain").walk([tasks.sample("train", i) for i in indices], steps)
    return stage.rollouts


@pytest.mark.filterwarnings("ignore:.*Box")  # the checker would have finite observations, and actions from -1 to 1
@pytest.mark.parametrize("name", IDS)
def test_gymnasiums_checker_passes(name):
    environment = gymnasium.make(IDS[name])
    check_env(environment.unwrapped, skip_render_check=True)
    assert environment.spec.max_episode_steps == (100 if name == "navigation" else 200)


@pytest.mark.parametrize(
    ("reward", "expected"), [("squared", [-0.05, -0.01, 0]), ("distance", [-(0.05**0.5), -0.1, 0])]
)
def test_navigation_of_a_worked_example(reward, expected):
    """The mean (5, −5) is clipped to a diagonal stride, until the second coordinate is there."""
    policy = Actors(lambda x: torch.tensor([5.0, -5.0]) * (x > -0.15), 1.0)
    tasks = rl.Tasks("navigation", rollouts=1, reward=reward)
    found = roll_out(tasks, [Task(np.array([0.3, -0.2]), (0,))], policy, torch.float32, 0, explore=False)
    assert found.observations.ravel() == pytest.approx([0, 0, 0.1, -0.1, 0.2, -0.2, 0.3, -0.2])
    assert found.rewards.ravel() == pytest.approx(expected, abs=1e-7)
    assert (found.lengths.item(), found.truncated.item(), found.actions[0].ravel().tolist()) == (3, False, [5, -5])
    assert found.returns.item() == pytest.approx(sum(expected))


def test_tasks_are_drawn_from_the_papers_ranges():
    generator = np.random.default_rng(0)
    goals, ways, speeds = (
        np.array([family.sample_task(generator) for _ in range(1000)])
        for family in (Navigation(), CheetahDirection(), CheetahVelocity())
    )
    assert [*goals.min(0), *goals.max(0), speeds.min(), speeds.max()] == pytest.approx(
        [-0.5, -0.5, 0.5, 0.5, 0, 2], abs=0.02
    )
    assert set(ways) == {-1, 1} and abs(ways.mean()) < 0.1


@pytest.mark.parametrize("frame_skip", [1, 5])
def test_the_cheetahs_rewards_follow_from_gymnasiums_own_cheetah(frame_skip):
    action, seeds = np.array([1, -1, 0.5, 0, 0, -0.5]), np.array([[7]])  # ‖a‖² = 2.5
    theirs = gymnasium.make("HalfCheetah-v5", frame_skip=frame_skip)
    theirs.reset(seed=7)
    observation, *_, info = theirs.step(action)
    velocity = info["x_velocity"]
    assert observation[VELOCITY] == theirs.unwrapped.data.qvel[0]
    for family, task, expected in ((CheetahDirection, -1, -velocity), (CheetahVelocity, 1.5, -abs(1.5 - velocity))):
        ours = family(frame_skip)
        ours.reset([task], seeds)
        outcome = ours.step(action[None, None], np.ones((1, 1), bool))
        assert (outcome.rewards.item(), ours.seconds) == pytest.approx((expected - 0.125, 0.01 * frame_skip))
        assert outcome.observations.ravel() == pytest.approx(observation, abs=1e-6)


def test_the_cheetah_leaves_no_log(tmp_path):
    rolled(small_tasks("cheetah-direction"), [0])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", IDS)
def test_batches_equal_gymnasium_environments_stepped_one_by_one(name, two_threads):
    rollouts, horizon = (20, 100) if name == "navigation" else (2, 30)
    batched, single = (
        rolled(rl.Tasks(environment, rollouts=rollouts, horizon=horizon), range(3))
        for environment in (name, lambda: gymnasium.make(IDS[name]).unwrapped)
    )
    assert batched.lengths.tolist() == single.lengths.tolist()
    assert name != "navigation" or batched.lengths.min() < horizon
    np.testing.assert_allclose(batched.rewards, single.rewards, atol=1e-5)
    np.testing.assert_allclose(*(each.observations[1:][each.running] for each in (batched, single)), atol=1e-5)


@pytest.mark.parametrize("kind", ["navigation", "doors"])
def test_a_tasks_episodes_do_not_depend_on_its_neighbours(kind):
    tasks = small_tasks(kind)
    together, alone = rolled(tasks, [4, 0, 9], steps=2), rolled(tasks, [9], steps=2)
    assert together.returns[2] == pytest.approx(alone.returns[0])
    assert len(set(together.returns)) > 1


def test_held_out_tasks_are_other_tasks():
    tasks = small_tasks()
    keys = [("train", 0, 0), ("train", 0, 1), ("train", 1, 0), ("val", 0), ("test", 0), ("test", 1)]
    assert len({tuple(tasks.sample(*key).value) for key in keys}) == len(keys)


def test_termination_truncation_and_the_horizon_are_told_apart():
    found = rolled(rl.Tasks(doors, rollouts=40), [0])
    last = np.take_along_axis(found.actions[..., 0], found.lengths[None] - 1, 0)[0]
    assert (found.truncated == (last != 2)).all() and (found.lengths[found.truncated] == 4).all()
    assert ((found.lengths == 4) & ~found.truncated).any()  # both at once is termination
    short = rolled(rl.Tasks(doors, rollouts=40, horizon=2), [0])
    assert (short.lengths.max(), short.truncated.any()) == (2, False)


@pytest.mark.parametrize(
    "actions",
    [
        spaces.Box(-0.1, 0.1, (2, 2), np.float64),
        spaces.Box(np.float32([0, -np.inf]), np.float32([0.3, np.inf])),
        spaces.Discrete(2, start=-1),
        spaces.MultiDiscrete([[2, 5]], start=[[3, -2]]),
        spaces.MultiBinary(3),
    ],
    ids=str,
)
def test_each_kind_of_action_trains_and_ships(actions, tmp_path):
    tasks = rl.Tasks(Echo, rollouts=8, horizon=3, actions=actions)
    learner = small_learner(tasks).float()
    trainer = rl.Trainer(learner, tasks, 2)
    trainer.step()
    rl.adapt(learner, tasks, 1.0).save(tmp_path / "policy")
    policy = fewstep.load(tmp_path / "policy")
    assert trainer._noted["accepted"] == 1
    for generator in (None, *[np.random.default_rng(0)] * 10):
        assert actions.contains(policy.act([1.0], generator=generator))


def changed(**attributes):
    return type("Changed", (Doors,), attributes)


ONE = Doors()


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("navigatoin", "Did you mean 'navigation'"),
        (ONE, "Give a class or function"),
        (lambda: ONE, "Make a new one at every call"),
        (dict, "must be a gymnasium.Env, and this is a dict"),
        (functools.partial(gymnasium.make, "CartPole-v1"), "CartPoleEnv has no sample_task or set_task"),
        (Echo, "when it was made: TypeError"),
        (changed(action_space=spaces.Box(0, 5, (1,), np.int64)), "must be a Box of floats"),
        (changed(action_space=spaces.Discrete(10**9)), "the limit is 100,000"),
        (changed(observation_space=spaces.Sequence(spaces.Discrete(2))), "must flatten"),
        (changed(observation_space=spaces.Box(0, 1, (3,)), seen=lambda _: [0.0]), "1 number.s., but its .* has 3"),
        (changed(reset=lambda self, seed: np.zeros(2)), r"reset must return \(observation, info\)"),
        (changed(step=lambda self, _: (self.seen(), [1, 2], True, False, {})), r"one number, not \[1, 2\]"),
        (changed(seen=lambda _: np.linalg.inv(np.zeros((2, 2)))), r"Singular matrix \(test_rl_environments.py, line"),
        (changed(sample_task=lambda self: 1), "in sample_task: TypeError"),
        (changed(sample_task=lambda self, _: {}), r"in set_task, on the task \{\}: KeyError: 'door' \(worlds.py, line"),
    ],
)
def test_an_unsuitable_environment_is_refused_with_the_cause(environment, message):
    with pytest.raises(fewstep.FewstepError, match=message):
        rolled(rl.Tasks(environment, horizon=4), [0])


def test_an_environment_without_a_time_limit_ends_by_itself_or_is_stopped(caplog):
    assert (rolled(rl.Tasks(Doors), [0]).lengths.max(), caplog.text) == (4, "")
    assert rolled(rl.Tasks(Echo, rollouts=1, actions=spaces.Discrete(2)), [0], steps=1).lengths.item() == 1000
    assert caplog.text.count("Set the horizon") == 1


def test_episodes_too_large_to_hold_are_refused():
    with pytest.raises(fewstep.FewstepError, match="the limit is 1,073,741,824"):
        rolled(rl.Tasks("navigation", rollouts=10**4, horizon=10**6), [0])


def test_testing_makes_no_more_copies_than_training_and_every_one_is_closed():
    closed = []
    with rl.Tasks(changed(close=lambda self: closed.append(self)), rollouts=3, horizon=4) as tasks:
        rl.Trainer(small_learner(tasks), tasks, 2).fit(1, validation_episodes=9)
    assert len(closed) == 6


def test_an_environments_own_generator_is_seeded_everywhere():
    own = changed(
        sample_task=lambda self, _: self.np_random.integers(3),
        set_task=lambda self, task: setattr(self, "door", 4 + (task + self.np_random.integers(2)) % 3),
    )
    first, second = (rolled(rl.Tasks(own), range(5)).rewards for _ in range(2))
    assert first.tolist() == second.tolist()


def test_a_reward_may_be_an_array_of_one():
    found = rolled(rl.Tasks(lambda: gymnasium.wrappers.TransformReward(doors(), lambda _: np.ones(1))), [0])
    assert found.returns.item() == found.lengths.mean()
