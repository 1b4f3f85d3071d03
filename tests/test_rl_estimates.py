"""Distributions, returns, the baseline and advantages."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close
from worlds import doors, small_learner

from fewstep import rl
from fewstep.models.actions import Continuous, Discrete
from fewstep.rl.advantages import advantages, baseline, discounted, with_tails
from fewstep.rl.inner import Agent
from fewstep.rl.rollouts import Rollouts

BOX, CHOICES = Continuous((2,), (-1, -1), (1, 2)), Discrete((2,), (0, 5), (2, 3))


def test_gaussians_agree_with_pytorchs():
    (old, new), actions = torch.randn(2, 9, 4), torch.randn(9, 2)
    before, after = (Normal(each[:, :2], each[:, 2:].exp()) for each in (old, new))
    assert_close(BOX.log_probability(new, actions), after.log_prob(actions).sum(1))
    assert_close(BOX.kl(old, new), kl_divergence(before, after).sum(1))


def test_choices_agree_with_pytorchs():
    (old, new), actions = torch.randn(2, 9, 6), torch.stack([torch.randint(n, (9,)) for n in (2, 3)], 1)
    before, after = ([Categorical(logits=each[:, :2]), Categorical(logits=each[:, 3:])] for each in (old, new))
    assert_close(CHOICES.log_probability(new, actions.float()), sum(map(Categorical.log_prob, after, actions.T)))
    assert_close(CHOICES.kl(old, new), sum(map(kl_divergence, before, after)))


def test_gaussian_draws_follow_each_tasks_own_policy():
    tasks = rl.Tasks("navigation", rollouts=2000, horizon=2)
    learners = [small_learner(tasks, "maml", seed=seed) for seed in (0, 1)]
    weights, drawn = [dict(each.model.named_parameters()) for each in learners], [tasks.sample("train", 0)] * 2
    found = Agent(learners[0], tasks, "plain").roll_out(drawn, weights, 0)
    for task, learner in enumerate(learners):
        mean, log_std = learner.model(torch.from_numpy(found.observations[1, task])).detach().chunk(2, 1)
        z = (torch.from_numpy(found.actions[1, task]) - mean) / log_std.exp()
        assert [*z.mean(0), *z.std(0)] == pytest.approx([0, 0, 1, 1], abs=0.06)

    learner.model.log_std.data -= 5
    learner.model.head.bias.data -= learner.model(torch.zeros(1, 2).double())[0, :2]
    policy, generator = rl.adapt(learner, tasks, [0, 0], steps=0), np.random.default_rng(0)
    actions = np.array([policy.act([0, 0], generator=generator) for _ in range(500)])
    assert actions.std(0) == pytest.approx(learner.model.log_std.exp().tolist(), rel=0.1)


def test_discrete_draws_follow_the_distribution():
    generator, count = np.random.default_rng(0), 20_000
    logits = torch.tensor([0.25, 0.75, 99, 0.1, 0.3, 0.6]).log()
    drawn = CHOICES.allowed(CHOICES.chosen(logits, torch.from_numpy(CHOICES.noise(generator, count))))
    assert (drawn.flatten().bincount() / count).tolist() == pytest.approx(
        [0.25, 0.75, 0, 0, 0, 0.1, 0.3, 0.6], abs=0.01
    )


def test_discounted_returns_of_a_worked_example():
    assert discounted(np.array([1, 2, 4]), 0.5).tolist() == [3, 4, 4]


@pytest.mark.parametrize(("gae_lambda", "expected"), [(1, [2, 2, 1]), (0.5, [1.4375, 1.75, 1]), (0, [1, 1.5, 1])])
def test_advantages_of_a_worked_example(gae_lambda, expected):
    """Rewards 1, 2, 4, values 1, 2, 3 and γ = ½ give δ = 1, 1.5, 1."""
    assert advantages(np.array([1.0, 2, 4, 0]), np.array([1.0, 2, 3, 0]), 0.5, gae_lambda).tolist() == [*expected, 0]


# Two episodes, of 2 and 4 time steps that each earn 1. With γ = ½, going on is worth 6/3, or 6/3.5 if one terminates.
@pytest.mark.parametrize(
    ("ends", "discount", "first_returns"),
    [
        (("terminated", "terminated"), 0.5, [1.5, 1.875]),
        (("terminated", "horizon"), 0.5, [1.5, 1.875]),
        (("truncated", "truncated"), 0.5, [2, 2]),
        (("truncated", "horizon"), 0.5, [2, 2]),
        (("terminated", "truncated"), 0.5, [1.5, 1.875 + 6 / 3.5 / 16]),
        (("terminated", "truncated"), 1.0, [2, 4 + 6]),
        (("truncated", "truncated"), 1.0, [2, 4]),
    ],
)
def test_what_follows_an_episode_in_a_worked_example(ends, discount, first_returns):
    lengths, ends = np.array([[2, 4]]), np.array([ends])
    rewards = (np.arange(4)[:, None, None] < lengths).astype(float)
    rollouts = Rollouts(None, None, rewards, lengths, ends == "terminated", ends == "truncated")
    assert discounted(with_tails(rollouts, discount), discount)[0, 0] == pytest.approx(first_returns)
    assert rollouts.returns.item() == 3


def features(observation, time):
    return [*observation, *observation**2, time / 100, (time / 100) ** 2, (time / 100) ** 3, 1]


def test_the_baseline_is_scikit_learns_ridge():
    generator = np.random.default_rng(0)
    observations, returns = generator.normal(size=(40, 3, 2)), generator.normal(size=(40, 3))
    running = np.arange(40)[:, None] < [40, 7, 25]
    x = np.array([[features(each, time) for each in row] for time, row in enumerate(observations)])
    expected = Ridge(1e-5, fit_intercept=False).fit(x[running], returns[running]).predict(x.reshape(-1, 8))
    assert baseline(observations, returns, running).ravel() == pytest.approx(expected, abs=1e-8)


def test_the_baseline_takes_huge_and_repeated_observations():
    generator = np.random.default_rng(0)
    huge, small = 1e9 * generator.normal(size=(20, 4)), generator.normal(size=(20, 4))
    returns = huge / 1e9 + 3 * small
    values = baseline(np.stack([huge, huge, small, 0 * small], -1), returns, np.ones((20, 4), bool))
    assert values == pytest.approx(returns, abs=1e-4)


@pytest.mark.parametrize(("size", "rollouts"), [(50_000, 4), (8, 3)])
def test_with_too_many_observations_or_too_few_rows_the_baseline_takes_the_time_alone(size, rollouts):
    generator = np.random.default_rng(0)
    observations, returns = generator.normal(size=(1, rollouts, size)), generator.normal(size=(1, rollouts))
    assert baseline(observations, returns, np.ones((1, rollouts), bool)) == pytest.approx(returns.mean(), abs=1e-4)


def test_experience_is_a_plain_loop_over_the_episodes():
    tasks = rl.Tasks(doors, rollouts=40)
    (stage,) = Agent(small_learner(tasks, seed=1), tasks, "plain").walk([tasks.sample("train", i) for i in range(2)], 0)
    rollouts = stage.rollouts
    assert 0 < rollouts.truncated.sum() < rollouts.truncated.size
    for task, found in enumerate(stage.experiences):
        seen, lengths, terminated = rollouts.observations[:, task], rollouts.lengths[task], rollouts.terminated[task]
        rows = [(t, e) for t, e in itertools.product(range(4), range(40)) if t < lengths[e]]
        x = [features(seen[t, e], t) for t, e in rows]
        y = [sum(0.99 ** (k - t) * rollouts.rewards[k, task, e] for k in range(t, lengths[e])) for t, e in rows]
        tail = 0.0
        for _ in range(3000):
            tail = rollouts.rewards[:, task].sum() / len(rows) + 0.99 * tail * (1 - terminated.sum() / len(rows))
        y = np.array(y) + [0.99 ** (lengths[e] - t) * tail * (not terminated[e]) for t, e in rows]
        raw = y - Ridge(1e-5, fit_intercept=False, solver="svd").fit(x, y).predict(x)
        assert found.taken[:, -1].numpy() == pytest.approx((raw - raw.mean()) / raw.std(), abs=1e-5)
        assert found.taken[:, 0].tolist() == [rollouts.actions[t, task, e, 0] for t, e in rows]
        assert found.observations.tolist() == [seen[t, e].tolist() for t, e in rows]
