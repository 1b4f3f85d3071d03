"""Environments under Gymnasium's normalising wrappers, and others that keep running statistics."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from helpers import needs_compiler
from torch.testing import assert_close
from worlds import Gauge, normalized_gauge, small_learner, small_tasks

import fewstep
from fewstep import rl
from fewstep.models.policy_network import ObservationStatistics

RAW = np.array([[5000, 0], [5100, 0.01], [4870, -0.02]], np.float32)


def trained(tasks, iterations=2, engine="plain", out=None):
    learner = small_learner(tasks)
    rl.Trainer(learner, tasks, 2, cg_steps=3, engine=engine).fit(iterations, validation_episodes=2, out=out)
    return learner


def tasks_of(make):
    return rl.Tasks(make, rollouts=5, horizon=4)


def test_merged_statistics_are_those_of_all_the_rows():
    statistics, rows = ObservationStatistics(2).double(), 1e4 + torch.randn(50, 2, dtype=torch.float64)
    statistics.include(statistics.sums(rows[:7]))
    statistics.include(statistics.sums(rows[7:9]) + statistics.sums(rows[9:]))
    assert_close([statistics.mean, statistics.variance], [rows.mean(0), rows.var(0, correction=0)])
    assert statistics.count == 50


def test_the_statistics_are_those_of_the_observations_that_training_acted_on():
    acted_on = []

    class Noting(Gauge):
        def seen(self):
            self.last = super().seen()
            return self.last

        def step(self, action):
            acted_on.append(self.last)
            return super().step(action)

    tasks = tasks_of(lambda: wrappers.NormalizeObservation(Noting()))
    learner = small_learner(tasks)
    trainer = rl.Trainer(learner, tasks, 2, engine="plain")
    acted_on.clear()
    trainer.step(), trainer.step()
    expected, statistics = torch.tensor(np.array(acted_on)), learner.model.statistics
    rl.evaluate(learner, tasks, episodes=2), rl.adapt(learner, tasks, 1.0)  # which must leave them alone
    assert_close([statistics.mean, statistics.variance], [expected.mean(0), expected.var(0, correction=0)])


@pytest.mark.parametrize("engine", ["plain", pytest.param("compiled", marks=needs_compiler)])
def test_frozen_statistics_train_as_the_same_fixed_scaling_does(engine):
    mean, variance = np.array([5000.0, 0]), np.array([1e4, 1e-4])

    def frozen():
        environment = wrappers.NormalizeObservation(Gauge(), epsilon=1e-4)
        environment.obs_rms.mean, environment.obs_rms.var, environment.update_running_mean = mean, variance, False
        return environment

    def fixed():
        return wrappers.TransformObservation(Gauge(), lambda raw: (raw - mean) / np.sqrt(variance + 1e-4), None)

    ours, theirs = trained(tasks_of(frozen), engine=engine), trained(tasks_of(fixed))
    assert_close(list(ours.parameters()), list(theirs.parameters()), rtol=1e-4, atol=1e-5)


def test_a_saved_policy_and_its_export_act_on_raw_observations(tmp_path):
    tasks = small_tasks("gauge")
    learner = trained(tasks)
    rl.adapt(learner, tasks, 1.0, steps=0).save(tmp_path / "policy")
    network, policy = learner.model.float().requires_grad_(False), fewstep.load(tmp_path / "policy")
    wrapper = wrappers.NormalizeObservation(Gauge())
    wrapper.obs_rms.mean, wrapper.obs_rms.var = network.statistics.mean.numpy(), network.statistics.variance.numpy()
    wrapper.update_running_mean = False
    expected = network.head(network.body(torch.from_numpy(wrapper.observation(RAW)))).numpy()
    assert np.abs(expected).max() < 9 and np.ptp(expected) > 0.01
    policy.export(tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()(torch.from_numpy(RAW))
    predicted = [each.prediction for each in policy.predict([{"o1": a, "o2": b} for a, b in RAW.tolist()])]
    for found in ([policy.act(row) for row in RAW], exported, predicted):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_resuming_and_scoring_in_new_copies_give_the_same_numbers(tmp_path):
    trained(small_tasks("gauge"), 1, out=tmp_path)
    resumed, whole = trained(small_tasks("gauge"), out=tmp_path), trained(used := small_tasks("gauge"))
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    new = rl.evaluate(resumed, small_tasks("gauge"), episodes=3)
    assert new.mean == pytest.approx(rl.evaluate(whole, used, episodes=3).mean, rel=1e-12)


def test_a_policy_scores_the_same_on_the_environment_without_its_wrapper():
    learner = trained(tasks := tasks_of(lambda: wrappers.NormalizeObservation(Gauge())), 1)
    assert rl.evaluate(learner, tasks_of(Gauge), episodes=3) == rl.evaluate(learner, tasks, episodes=3)


def test_an_outer_wrapper_reads_observations_under_the_policys_statistics():
    read = []

    class Reading(gymnasium.Wrapper):
        def step(self, action):
            read.append((result := super().step(action))[0])
            return result

    learner, tasks = trained(small_tasks("gauge")), tasks_of(lambda: Reading(normalized_gauge()))
    tasks.network()  # which tries the environment out
    read.clear()
    rl.evaluate(learner, tasks, episodes=4)
    assert np.abs(np.mean(read, 0)).max() < 1 and np.std(read, 0) == pytest.approx([1, 1], abs=0.5)


def test_normalized_rewards_are_reported_in_their_own_units():
    learner = small_learner(plain := tasks_of(Gauge))
    normalized = tasks_of(lambda: wrappers.NormalizeReward(Gauge()))
    assert rl.evaluate(learner, normalized, episodes=3) == rl.evaluate(learner, plain, episodes=3)


def test_a_policy_without_statistics_is_refused_an_environment_that_needs_them():
    with pytest.raises(fewstep.FewstepError, match="holds no statistics"):
        rl.evaluate(small_learner(tasks_of(Gauge)), small_tasks("gauge"))


class Centring(gymnasium.ObservationWrapper):
    mean = 0

    def observation(self, observation):
        self.mean += 0.01 * (observation - self.mean)
        return observation - self.mean


class Clipping(wrappers.NormalizeObservation):
    def observation(self, observation):
        return super().observation(observation).clip(-5, 5)


class Doubling(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest = super().step(action)
        return 2 * observation, *rest


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Centring(Gauge()), "depend on those before them"),
        (lambda: Clipping(Gauge()), "Clipping has a custom normalisation"),
        (lambda: Doubling(normalized_gauge()), "A wrapper changes the observations after"),
        (lambda: wrappers.FrameStackObservation(normalized_gauge(), 2), "FrameStackObservation changes"),
        (lambda: wrappers.NormalizeObservation(normalized_gauge()), "NormalizeObservation changes"),
        (lambda: wrappers.ClipReward(wrappers.NormalizeReward(Gauge()), -1, 1), "ClipReward changes the rewards"),
    ],
)
def test_statistics_that_cannot_be_kept_are_refused(make, message):
    with pytest.raises(fewstep.FewstepError, match=message):
        tasks_of(make).network()


def test_noise_that_no_seed_repeats_is_not_taken_for_statistics():
    def noisy():
        return wrappers.TransformReward(Gauge(), lambda reward: reward + np.random.default_rng().random())

    tasks = tasks_of(noisy)
    assert np.isfinite(rl.evaluate(small_learner(tasks), tasks, episodes=2).mean)
