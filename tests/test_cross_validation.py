"""The rules that `adapt` fits, and what it says of them."""

import numpy as np
import pytest
import scipy.stats
import torch
from sklearn.linear_model import Ridge, RidgeClassifier

from fewstep.analysis import cross_validation
from fewstep.deploy.estimate import estimate
from fewstep.heads import balanced


def clusters(sizes, spread, features=12):
    y = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.eye(features)[y] + spread * torch.randn(len(y), features) + 3, y


def alone(y):
    return torch.arange(len(y))


def held_by_ridge(x, y):
    return cross_validation.held_out(by_ridge(x, y), y, alone(y))


def by_ridge(x, y, penalty=0.3):
    return lambda fitted, tested: balanced.ridge(penalty, x[fitted], y[fitted])(x[tested])


def test_ridge_is_scikit_learns_with_balanced_classes():
    x, y = clusters([1, 3, 9], 0.5)
    weights = (13 / 3 / y.bincount()[y]).numpy()
    size = np.average(((x.numpy() - np.average(x, 0, weights)) ** 2).sum(1), weights=weights)
    theirs = RidgeClassifier(0.3 * size, class_weight="balanced").fit(x, y).decision_function(x)
    assert np.allclose(balanced.ridge(0.3, x, y)(x) / 10, (theirs + 1) / 2, atol=1e-4)
    values = 100 + x[:, 0]
    theirs = Ridge(0.3 * x.var(0, correction=0).sum().item()).fit(x, values).predict(x)
    assert np.allclose(balanced.ridge(0.3, x, values)(x), theirs, atol=1e-4)


@pytest.mark.parametrize("sizes", [[1, 3, 4], [9, 2, 9]])
def test_the_discriminant_is_its_formula(sizes):
    x, y = clusters(sizes, 0.5)
    wide = x.double().numpy()
    means = np.stack([wide[y == label].mean(0) for label in range(3)])
    residuals, offsets, centred = wide - means[y], means - means.mean(0), wide - means.mean(0)
    penalty = 0.3 * (residuals**2).sum(1).mean()
    inverse = penalty * np.linalg.inv(residuals.T @ residuals + penalty * np.eye(12))
    logits = centred @ inverse @ offsets.T / np.sqrt(np.diag(offsets @ inverse @ offsets.T))
    expected = 10 * logits / np.sqrt((centred**2).sum(1).mean())
    assert np.allclose(balanced.discriminant(0.3, x, y)(x), expected, atol=1e-4)
    assert not balanced.discriminant(0.3, torch.ones_like(x), y)(x).any()


def test_folds_take_neighbours_and_spare_a_lone_example():
    y = torch.tensor([2, 0, 2, *[1] * 10])
    assert cross_validation.folds(y, alone(y)).tolist() == [0, -1, 1, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert cross_validation.held_out(None, torch.tensor([0, 1, 2] * 3), torch.arange(9)) is None


def test_a_group_is_never_on_both_sides_of_a_fit_and_known_examples_are_never_tested():
    x, y = clusters([18, 18, 18, 4], 0.5)
    groups = torch.cat([torch.arange(54) // 18 * 18 + torch.arange(54) % 6, torch.full((4,), 54)])
    groups[groups == 0] = cross_validation.FITTED_ONLY
    tested_groups = set()

    def predict(fitted, tested):
        assert not set(groups[fitted].tolist()) & set(groups[tested].tolist())
        assert {0, 6, 12, 54} <= set(fitted.tolist())
        tested_groups.update(groups[tested].tolist())
        return by_ridge(x, y)(fitted, tested)

    assert len(cross_validation.nested({"one": predict, "other": predict}, y, groups).rows) == 51
    assert tested_groups == set(groups.tolist()) - {-1, 54}


def test_an_estimate_takes_ten_groups_from_half_of_the_classes():
    y = torch.arange(60) // 30
    assert cross_validation.can_estimate(y, torch.arange(60) // 6)
    assert not cross_validation.can_estimate(y, torch.cat([torch.arange(30) // 6, 10 + torch.arange(30) // 8]))
    for lone, expected in ((2, True), (3, False)):
        y = torch.tensor([0] * 5 + [1] * 5 + list(range(2, 2 + lone)))
        assert cross_validation.can_estimate(y, alone(y)) == expected


def test_copies_of_an_example_change_neither_the_estimate_nor_its_interval_nor_the_calibration():
    logits, y = clusters([8, 6, 6], 0.8, features=3)
    logits[0] = torch.tensor([9.0, 0, 0])
    once = cross_validation.HeldOut(alone(y), logits.double(), y, alone(y))
    often = cross_validation.HeldOut(*(each[[0] * 30 + list(range(20))] for each in once))
    right = int((logits.argmax(1) == y).sum())
    low, high = scipy.stats.binomtest(right, 20).proportion_ci(method="wilson")
    expected = {"mean": right / 20, "low": low, "high": high, "baseline": 8 / 20}
    assert estimate(often, often.y, often.groups) == pytest.approx(expected, abs=1e-4)
    assert cross_validation.inverse_temperature(often) == pytest.approx(
        cross_validation.inverse_temperature(once), rel=1e-4
    )


def test_the_interval_is_wilsons():
    expected = scipy.stats.binomtest(23, 25).proportion_ci(method="wilson")
    assert cross_validation.wilson(23, 25) == pytest.approx(tuple(expected), abs=1e-4)


def test_calibration_finds_the_true_factor_and_never_means_certainty():
    logits = torch.randn(5000, 4, dtype=torch.float64)
    y = torch.multinomial((2 * logits).softmax(1), 1)[:, 0]
    assert cross_validation.inverse_temperature(cross_validation.HeldOut(y, logits, y, alone(y))) == pytest.approx(
        2, rel=0.05
    )
    y = torch.arange(20) % 2
    perfect = torch.eye(2, dtype=torch.float64)[y]
    factor = cross_validation.inverse_temperature(cross_validation.HeldOut(y, perfect, y, alone(y)))
    assert (factor * perfect).softmax(1).max() == pytest.approx(21 / 22, abs=1e-4)


def test_the_choice_is_made_afresh_in_each_fold_and_never_sees_it():
    x, y = clusters([10, 10, 10], 0.2)
    seen = []

    def good(fitted, tested):
        seen.append((set(fitted.tolist()), set(tested.tolist())))
        return by_ridge(x, y)(fitted, tested)

    candidates = {"noise": by_ridge(torch.randn_like(x), y), "good": good}
    assert cross_validation.choose(candidates, y, alone(y)) == "good"
    assert cross_validation.choose({"first": good, "same": good}, y, alone(y)) == "first"
    seen.clear()
    held = cross_validation.nested(candidates, y, alone(y))
    assert (held.outputs.argmax(1) == held.y).all()
    for *inner, (fitted, tested) in (seen[start : start + 6] for start in range(0, 30, 6)):
        assert (len(tested), fitted & tested) == (6, set())
        assert all(a | b == fitted and not a & b for a, b in inner)


def test_a_wrong_label_or_value_is_pointed_out():
    x, y = clusters([6, 6, 6], 0.05)
    assert cross_validation.suspects(held_by_ridge(x, y)) == []
    y[2] = 1
    assert cross_validation.suspects(held_by_ridge(x, y)) == [(2, 0)]
    x = torch.rand(30, 1)
    y = 5 * x + 0.1 * torch.randn(30, 1)
    assert cross_validation.suspects(held_by_ridge(x, y)) == []
    y[7] *= 100
    assert [row for row, _ in cross_validation.suspects(held_by_ridge(x, y))] == [7]
