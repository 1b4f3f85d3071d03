"""The Gaussian process's mathematics, against plain formulas, quadrature and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from statsmodels.formula.api import mixedlm
from torch.testing import assert_close

import fewstep
from fewstep.analysis.mixed_model import MixedModel
from fewstep.distributions import student_quantile
from fewstep.heads.gaussian_process.ensemble import Warp
from fewstep.heads.gaussian_process.posterior import Rows, condition_on_classes, condition_on_numbers
from fewstep.heads.gaussian_process.prior import Prior
from fewstep.training.priors.likelihood import numbers_loss


def task(rows, features=2):
    x = torch.rand(1, 1, rows, features).double() * 4 - 2
    return x, x.sin().sum(-1)[:, :, None], torch.ones(1, 1, rows, dtype=torch.bool)


def kernel(terms, other):
    """The covariance, one pair of rows at a time."""

    def between(i, j):
        distance = (terms.position[0, 0, i] - other.position[0, 0, j]).norm()
        smooth, rough = terms.amplitudes[0, 0, i] * other.amplitudes[0, 0, j]
        return terms.loadings[0, 0, i] @ other.loadings[0, 0, j] + (smooth * (1 + distance) + rough) / distance.exp()

    return torch.tensor([[between(i, j) for j in range(other.mean.shape[2])] for i in range(terms.mean.shape[2])])


@pytest.fixture
def prior():
    return Prior(2).requires_grad_(False)


def test_the_posterior_is_that_of_the_textbook_and_ignores_padding(prior):
    (x, y, present), asked = task(9), prior(task(4)[0])
    present[..., 7:], y[..., 7:] = False, 1e6
    posterior, added = condition_on_numbers(Rows(prior(x), present), y, prior.freedom)
    known = prior(x[:, :, :7])
    inverse, cross = (kernel(known, known) + known.noise.flatten().diag()).inverse(), kernel(known, asked)
    residuals, freedom = y.flatten()[:7] - known.mean.flatten(), prior.freedom.item()
    expected = (
        asked.mean.flatten() + cross.T @ inverse @ residuals,
        (kernel(asked, asked) - cross.T @ inverse @ cross).diag(),
    )
    assert_close(tuple(each.flatten() for each in posterior.at(asked)), expected, atol=1e-5, rtol=0)
    assert posterior.factor.item() == pytest.approx((freedom + residuals @ inverse @ residuals) / (freedom + 7))
    assert not added.any()


def test_the_loss_is_the_mean_of_two_t_likelihoods(prior):
    x, y, present = task(6)
    terms, freedom = prior(x), prior.freedom.item()
    covariance, mean = (kernel(terms, terms) + terms.noise.flatten().diag()).numpy(), terms.mean.flatten().numpy()

    def density(rows):
        shape = covariance[np.ix_(rows, rows)] * freedom / (freedom + 2)
        return stats.multivariate_t(mean[rows], shape, freedom + 2).logpdf(y.flatten()[rows].numpy())

    later = sum(density([0, 1, row]) - density([0, 1]) for row in range(2, 6))
    loss = numbers_loss(Rows(terms, present), y, torch.zeros(()), prior.freedom, known=2)
    assert loss.item() == pytest.approx(-(density(list(range(6))) + later) / 2, rel=1e-5)


def test_a_large_task_is_close_to_the_exact_solution(prior):
    (x, y, present), asked = task(600), prior(task(50)[0])
    terms = prior(x)
    rows = Rows(terms, present)
    assert not rows.exact
    solved = torch.linalg.solve(
        terms.covariance(terms)[0, 0] + terms.noise.flatten().diag(), (y - terms.mean.mT)[0, 0, 0]
    )
    mean, _ = condition_on_numbers(rows, y, prior.freedom)[0].at(asked)
    assert_close(mean.flatten(), asked.mean.flatten() + solved @ terms.covariance(asked)[0, 0], atol=0.06, rtol=0)


def test_a_slip_of_the_decimal_point_counts_for_little(prior):
    (x, y, present), asked = task(12), prior(task(5)[0])
    y[..., -1] += 100
    posterior, added = condition_on_numbers(Rows(prior(x), present), y, prior.freedom)
    present[..., -1] = False
    without, _ = condition_on_numbers(Rows(prior(x), present), y, prior.freedom)
    assert (added.flatten() > 0).tolist() == [False] * 11 + [True]
    assert_close(posterior.at(asked)[0], without.at(asked)[0], atol=0.01, rtol=0)


def test_classes_get_the_posterior_that_sampling_gives(prior):
    x, y, present = task(7)
    terms, signs = prior(x), y.sign()[..., :6]
    draws = torch.distributions.MultivariateNormal(terms.mean.flatten(), kernel(terms, terms)).sample([400_000])
    weights = torch.special.ndtr(draws[:, :6] * signs.flatten()).prod(1)
    mean = weights @ draws[:, 6] / weights.sum()
    variance = weights @ (draws[:, 6] - mean).square() / weights.sum()
    found = condition_on_classes(Rows(prior(x[:, :, :6]), present[..., :6]), signs).at(prior(x[:, :, 6:]))
    assert [each.item() for each in found] == pytest.approx([mean.item(), variance.item()], abs=0.02)


def test_the_warp_is_a_logarithm_inside_its_range_and_can_be_undone_anywhere():
    warp, y = Warp(*torch.tensor([0.0, 1, 100, 0, 1]).double()), torch.tensor([-50.0, 0, 3, 100, 1e6]).double()
    assert_close(warp(y)[2:4], y[2:4].log())
    assert_close(warp.inverse(warp(y)), y)


@pytest.mark.parametrize("freedom", [1, 3, 10, 100])
def test_students_quantiles_are_scipys(freedom):
    assert student_quantile(freedom, 0.9) == pytest.approx(stats.t.ppf(0.95, freedom), rel=1e-4)


@pytest.fixture(scope="module")
def sleep():
    """Made-up rows with the shape and the sizes of lme4's sleepstudy, and MixedLM's fit to them."""
    random, subject, days = np.random.default_rng(0), np.repeat(np.arange(18), 10), np.tile(np.arange(10.0), 18)
    start, slope = random.normal([251, 10], [25, 6], (18, 2))[subject].T
    rows = pd.DataFrame(
        {"subject": subject, "days": days, "reaction": start + slope * days + random.normal(0, 25, 180)}
    )
    return rows, mixedlm("reaction ~ days", rows, groups=rows.subject, re_formula="~days").fit(reml=False)


def test_the_baseline_has_the_estimates_of_statsmodels(sleep):
    rows, theirs = sleep
    x, y, group = (torch.tensor(rows[name].to_numpy()) for name in ("days", "reaction", "subject"))
    ours = MixedModel.fit(x[:, None], y, group, [0])
    assert ours.weights.numpy() == pytest.approx(theirs.fe_params.to_numpy(), rel=1e-3)
    assert ours.effects.numpy() == pytest.approx(theirs.cov_re.to_numpy(), rel=0.02, abs=0.5)
    assert ours.noise.item() == pytest.approx(theirs.scale, rel=0.01)
    assert ours.predict(x[:10, None], y[:10], x[:10, None]).numpy() == pytest.approx(theirs.fittedvalues[:10], rel=1e-3)


def test_on_linear_data_the_default_predicts_as_the_mixed_model_does(sleep, tmp_path):
    rows, theirs = sleep
    fewstep.train(data=rows, task="subject", target="reaction", shots=5, test_episodes=4, out=tmp_path, quiet=True)
    model = fewstep.adapt(tmp_path, rows)
    population = model.predict_frame(rows.assign(subject=99)).prediction
    assert (model.predict_frame(rows).prediction - theirs.fittedvalues).abs().mean() < 0.25 * theirs.scale**0.5
    assert (population - theirs.predict(rows)).abs().mean() < 0.25 * theirs.scale**0.5


def test_the_head_trains_any_extractor_and_gives_a_variance():
    learner = fewstep.HeadLearner(fewstep.models.MLP(1, 4, hidden=[16]), fewstep.heads.GaussianProcess(4), F.mse_loss)
    tests, start = fewstep.data.SinusoidTasks("test"), learner.model.head.weight.detach().clone()
    before = fewstep.evaluate(learner, tests, episodes=20).mean
    fewstep.Trainer(learner, fewstep.data.SinusoidTasks(), batch_size=2, lr=0.02).fit(60)
    assert fewstep.evaluate(learner, tests, episodes=20).mean < 0.5 * before
    assert not torch.equal(start, learner.model.head.weight)
    x, y, *_ = next(iter(tests))
    near, far = learner.head.fit(learner.model(x), y)(learner.model(torch.stack([x[0], x[0] + 30]))).variance
    assert near < far
